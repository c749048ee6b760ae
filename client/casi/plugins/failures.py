"""Puts a plug-in's exception into words."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Collection
from pathlib import Path

from casi.errors import CasiError
from casi.plugins.redaction import redact

# gRPC refuses a status of over 8 KiB, and may spell one character in 12 bytes.
MAX_MESSAGE_LENGTH = 600


def explain(error: BaseException, secrets: Collection[str] = ()) -> str:
    """The exception's type, message and place. A traceback in the log could leak candidate text."""
    message = redact(str(error), secrets)[:MAX_MESSAGE_LENGTH]
    if not isinstance(error, CasiError):
        message = f"{type(error).__name__}: {message}"
        message += _place(error)
    return message.encode(errors="replace").decode()


def _place(error: BaseException) -> str:
    """The last line of the user's own code that it passed through."""
    libraries = (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_file() and not any(map(file.is_relative_to, libraries)):
            return f" ({file.name}, line {frame.lineno})"
    return ""
