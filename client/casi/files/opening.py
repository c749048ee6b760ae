"""Opens a user's file, gunzipping it if need be."""

from __future__ import annotations

import contextlib
import gzip
import importlib.util
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TextIO

from casi.errors import InvalidInputError

FilePath = str | os.PathLike[str]
STDIN = "-"
NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"
LOOKS_LIKE_A_RUN = "this looks like a run or its qrels. A run needs --qrels FILE"
PARQUET = "a Parquet file"

_BUFFER_BYTES = 2**16
_KINDS = {
    b"PAR1": PARQUET,
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"ARROW1": "an Arrow or Feather file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


def file_name(path: FilePath) -> str:
    return "standard input" if path == STDIN else os.fspath(path)


@contextlib.contextmanager
def open_binary(path: FilePath) -> Iterator[tuple[io.BufferedReader, Callable[[], int]]]:
    """The file's content, and a count of the bytes read from it (0 for a pipe)."""
    try:
        source = sys.stdin.fileno() if path == STDIN else path
        with io.BufferedReader(io.FileIO(source, closefd=path != STDIN), _BUFFER_BYTES) as raw:
            content: Any = raw
            if raw.peek(1).startswith(b"\x1f"):
                content = io.BufferedReader(gzip.GzipFile(fileobj=raw), _BUFFER_BYTES)
            yield content, raw.tell if raw.seekable() else int
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"{file_name(path)}: cannot be read: {cause}") from None


@contextlib.contextmanager
def open_text(path: FilePath) -> Iterator[TextIO]:
    with open_binary(path) as (content, _):
        if kind := binary_kind(content):
            raise InvalidInputError(f"{file_name(path)}: expected text, but this is {kind}")
        with as_text(content) as text:
            yield text


def as_text(content: BinaryIO) -> TextIO:
    """Bytes that are not UTF-8 are kept for `require_utf8`, to spoil only their own line."""
    return io.TextIOWrapper(content, "utf-8-sig", "surrogateescape")


def binary_kind(content: io.BufferedReader) -> str | None:
    """What the file is, if it is of a kind that is often taken for a table or a run."""
    head = content.peek(8)
    return next((kind for magic, kind in _KINDS.items() if head.startswith(magic)), None)


def require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInputError(NOT_UTF8) from None


def require_arrow() -> None:
    """Call this before importing a module that reads tables: Arrow is large, and slow to import."""
    if importlib.util.find_spec("pyarrow") is None:
        raise InvalidInputError(
            "reading a table needs pyarrow: install the extra casi[tables], or pip install pyarrow"
        )
