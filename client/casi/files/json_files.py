"""Reads groups from JSON one at a time, so that memory does not grow with the file.

msgspec could read a list only whole, and would lose all of it to one NaN or a cut-off end.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from casi import limits
from casi.errors import InvalidInputError
from casi.files.opening import require_utf8
from casi.files.schema import group_from_data, group_from_json
from casi.groups import Group

# JSON spells out what the wire packs, and repeats the texts that the wire sends once.
MAX_GROUP_CHARACTERS = 4 * limits.MAX_GROUP_BYTES
_BLOCK = 2**20
_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder()

# The line where a group starts, its id, and the group or what is wrong with it.
Parsed = tuple[int, str, Group | InvalidInputError]


def parse_groups(text: TextIO) -> Iterator[Parsed]:
    number, first = 1, text.readline(_BLOCK)
    while first.isspace():
        number, first = number + first.endswith("\n"), text.readline(_BLOCK)
    if first.lstrip().startswith("["):  # a list may be one vast line
        return _Document(text, first, number).parse()
    first, second = _read_line(text, first), _read_line(text)
    if _is_json_lines(first, second):
        rest = iter(lambda: _read_line(text), "")
        return _parse_lines(itertools.chain(filter(None, [first, second]), rest), number)
    return _Document(text, first + second, number).parse()


def _is_json_lines(first: str, second: str) -> bool:
    """Text that is not JSON at all is left to `_Document`, which stops at its first error."""
    if max(len(first), len(second)) > MAX_GROUP_CHARACTERS:
        return True
    if second.startswith("{") and '"rollouts"' in second:  # so the first may be cut short
        return True
    return '"' in first and "\0" not in first and not first.rstrip().endswith(("{", "[", ",", ":"))


def _read_line(text: TextIO, start: str = "") -> str:
    """The line that begins with `start`, cut off just past the limit."""
    line = start
    if not line.endswith("\n"):
        line += text.readline(MAX_GROUP_CHARACTERS + 1 - len(line))
    end = line
    while end and not end.endswith("\n"):
        end = text.readline(_BLOCK)
    return line


def _parse_lines(lines: Iterable[str], first_number: int) -> Iterator[Parsed]:
    """JSON Lines, where even broken JSON spoils only its own line."""
    for number, line in enumerate(lines, first_number):
        if len(line) > MAX_GROUP_CHARACTERS:
            yield number, "", _too_long()
        elif group := group_from_json(line):
            yield number, group.id, group
        elif not line.isspace():
            yield _parse_line(line, number)


def _parse_line(line: str, number: int) -> Parsed:
    try:
        return _convert(_JSON.decode(line.lstrip("\ufeff").rstrip()), line, number)
    except (ValueError, RecursionError) as error:
        return number, "", _not_json(error, line)


class _Document:
    """JSON values laid out freely, each a group or a list of groups. Broken JSON ends the file."""

    def __init__(self, text: TextIO, head: str, number: int) -> None:
        self._text = text
        self._buffer = head
        self._position = 0
        self._line = number

    def parse(self) -> Iterator[Parsed]:
        try:
            while self._peek():
                if self._take("["):
                    yield from self._list()
                elif self._peek() == "{":
                    yield self._group()
                else:
                    error = json.JSONDecodeError("Expecting a group", self._buffer, self._position)
                    raise _not_json(error, self._buffer[self._position :])
        except InvalidInputError as cause:
            yield self._line, "", InvalidInputError(f"{cause}. The rest of the file was not read")

    def _list(self) -> Iterator[Parsed]:
        while not self._take("]"):
            yield self._group()
            if not self._take(",") and self._peek() != "]":
                raise InvalidInputError("not valid JSON: expected ',' or ']' after a group")

    def _group(self) -> Parsed:
        self._peek()
        while True:
            start, line = self._position, self._line
            try:
                data, end = _JSON.raw_decode(self._buffer, start)
            except (ValueError, RecursionError) as error:
                self._read_on_or_raise(error)
            else:
                self._move_to(end)
                return _convert(data, self._buffer[start:end], line)

    def _read_on_or_raise(self, error: Exception) -> None:
        """Returns if the error may only mean that the buffer ends in the middle of the group."""
        seen = self._buffer[self._position :]
        if isinstance(error, json.JSONDecodeError):
            near_the_end = error.pos > len(self._buffer) - len("-Infinity")
            if near_the_end or error.msg.startswith("Unterminated string"):
                if len(seen) > MAX_GROUP_CHARACTERS:
                    raise _too_long()
                if self._read(min(len(seen), MAX_GROUP_CHARACTERS // 4)):
                    return
            self._move_to(error.pos)
        raise _not_json(error, seen)

    def _peek(self) -> str:
        """The next character after white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._move_to(space.end() if space else self._position)
            if self._position < len(self._buffer) or not self._read():
                return self._buffer[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read(self, at_least: int = 0) -> bool:
        if more := self._text.read(max(at_least, _BLOCK)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _convert(data: Any, source: str, line: int) -> Parsed:
    id = data.get("id") if isinstance(data, dict) else None
    id = str(id) if isinstance(id, str | int) else ""
    try:
        require_utf8(source)
        if _is_run(data):
            raise InvalidInputError("this looks like a run or its qrels. A run needs --qrels FILE")
        return line, id, group_from_data(data)
    except InvalidInputError as error:
        return line, id, error


def _is_run(data: Any) -> bool:
    """Whether it is scores by document by topic."""
    if not (isinstance(data, dict) and data.keys().isdisjoint(("context", "options"))):
        return False
    return bool(data) and all(isinstance(each, dict) for each in data.values())


def _not_json(error: Exception, source: str) -> InvalidInputError:
    try:
        require_utf8(source)
    except InvalidInputError as encoding_error:
        return encoding_error
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20]
        where = f"before {found!r}" if found else "at the end"
        return InvalidInputError(f"not valid JSON {where}: {error.msg.removesuffix(' at')}")
    return InvalidInputError(f"not valid JSON: {error}")


def _too_long() -> InvalidInputError:
    return InvalidInputError(f"a group may take at most {MAX_GROUP_CHARACTERS:,} characters")
