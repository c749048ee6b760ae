"""Finds the keys and passwords among a plug-in's settings, which are no part of its identity."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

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


def secrets_in(value: Any, declared: Collection[str] = ()) -> Iterator[str]:
    """The strings that `without_secrets` leaves out."""
    if isinstance(value, Mapping):
        for name, each in value.items():
            if isinstance(each, str) and (name in declared or _SECRET_NAME.fullmatch(str(name))):
                yield each
            yield from secrets_in(each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from secrets_in(each)
    elif isinstance(value, str):
        yield from (password for _, password in _URL_PASSWORD.findall(value))


def redact(text: str, secrets: Collection[str]) -> str:
    for secret in secrets:
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return text
