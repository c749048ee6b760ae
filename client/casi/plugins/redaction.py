"""Keeps a plug-in's keys and passwords out of its identity, its errors and the log."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from casi.errors import CasiError

# gRPC refuses a status of over 8 KiB, and may spell one character in 12 bytes.
MAX_MESSAGE_LENGTH = 600

# Not every "token": `eos_token` changes the answers, and leaving it out would serve stale ones.
_SECRET_NAME = re.compile(
    r"(.*[_-])?(api[_-]?key|(access|secret)_key|password|secret|authorization"
    r"|(access|api|auth|bearer|hf)_token)",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^/\s@]+)(?=@)")
_SHORTEST = 4  # a shorter one would be found all over an innocent line


def without_secrets(value: Any, declared: Collection[str] = ()) -> Any:
    """Settings, less those that are `declared` secret or are named as secrets are."""
    if isinstance(value, Mapping):
        return {
            name: without_secrets(each)
            for name, each in value.items()
            if name not in declared and not _SECRET_NAME.fullmatch(str(name))
        }
    if isinstance(value, list | tuple):
        return list(map(without_secrets, value))
    return _URL_PASSWORD.sub(r"\1", value) if isinstance(value, str) else value


def secrets_in(value: Any, declared: Collection[str] = (), secret: bool = False) -> Iterator[str]:
    """The lines of text that `without_secrets` leaves out, or all of a `secret` value."""
    if isinstance(value, Mapping):
        for name, each in value.items():
            named = name in declared or bool(_SECRET_NAME.fullmatch(str(name)))
            yield from secrets_in(each, secret=secret or named)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from secrets_in(each, secret=secret)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield from str(value).splitlines() if secret else ()
        yield from (password for _, password in _URL_PASSWORD.findall(str(value)))


def redact(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):  # one may be part of another
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return text


def quote(text: str, secrets: Collection[str]) -> str:
    """A plug-in's words, made fit to go in an error."""
    return redact(text, secrets)[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()


def explain(error: BaseException, secrets: Collection[str] = ()) -> str:
    """The exception's type, message and place. A traceback in the log could leak candidate text."""
    message = quote(str(error), secrets)
    if isinstance(error, CasiError):
        return message
    return f"{type(error).__name__}: {message}{quote(_place(error), ())}"


def _place(error: BaseException) -> str:
    """The last line of the user's own code that it passed through."""
    libraries = (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_file() and not any(map(file.is_relative_to, libraries)):
            return f" ({file.name}, line {frame.lineno})"
    return ""
