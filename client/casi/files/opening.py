"""Opens a user's file as text."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import TextIO

from casi.errors import InvalidInputError

FilePath = str | os.PathLike[str]
STDIN = "-"


def file_name(path: FilePath) -> str:
    return "standard input" if path == STDIN else os.fspath(path)


@contextlib.contextmanager
def open_text(path: FilePath) -> Iterator[tuple[TextIO, Callable[[], int]]]:
    """The file's text, gunzipped if need be, and a count of the bytes read (0 for a pipe).

    Bytes that are not UTF-8 are kept for `require_utf8`, so that they spoil only their own line.
    """
    try:
        with open(
            sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN
        ) as raw:
            binary = gzip.GzipFile(fileobj=raw) if raw.peek(1).startswith(b"\x1f") else raw
            with io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape") as text:
                yield text, raw.tell if raw.seekable() else int
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"{file_name(path)}: cannot be read: {cause}") from None


def require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInputError("not UTF-8 text; save the file as UTF-8") from None
