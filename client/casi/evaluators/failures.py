"""Puts a plug-in's exception into words."""

from __future__ import annotations

import traceback
from pathlib import Path

from casi.errors import CasiError

# gRPC refuses a status of over 8 KiB, and may spell one character in 12 bytes.
MAX_MESSAGE_LENGTH = 600


def explain(error: BaseException) -> str:
    """The exception's type, message and place. A traceback in the log could leak candidate text."""
    message = str(error)[:MAX_MESSAGE_LENGTH]
    if not isinstance(error, CasiError):
        message = f"{type(error).__name__}: {message}"
        frames = traceback.extract_tb(error.__traceback__)
        file = Path(frames[-1].filename) if frames else None
        if file and file.is_file() and file.parent != Path(__file__).parent:
            message += f" ({file.name}, line {frames[-1].lineno})"
    return message.encode(errors="replace").decode()
