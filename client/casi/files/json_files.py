"""Reads JSON Lines a line at a time, and any other JSON whole.

The parser is `json`, because msgspec refuses the NaN that Python writes for a missing score.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from casi import limits
from casi.errors import InvalidInputError
from casi.files.opening import require_utf8

# JSON spells out what the wire packs, and repeats the texts that the wire sends once.
MAX_LINE_CHARACTERS = 4 * limits.MAX_GROUP_BYTES
_FILLED = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


def json_values(
    text: TextIO, shortcut: Callable[[str], Any] = lambda _: None
) -> Iterator[tuple[str, Any]]:
    """Each value, or each item of a list, with its place. An error stands in for broken JSON.

    That spoils one line of JSON Lines, and the rest of any other file. `shortcut` is tried first on
    each line of JSON Lines, and returns None to pass.
    """
    lines = ((number, line) for number, line in enumerate(_lines(text), 1) if _FILLED.search(line))
    head = list(itertools.islice(lines, 1))
    if head and not head[0][1].lstrip().startswith("["):  # a list may be one vast line
        head += itertools.islice(lines, 2)
    if _is_json_lines([line for _, line in head]):
        for number, line in itertools.chain(head, lines):
            if len(line) > MAX_LINE_CHARACTERS:
                cause = f"a line may have at most {MAX_LINE_CHARACTERS:,} characters"
                yield f"line {number}", InvalidInputError(cause)
            elif (value := shortcut(line)) is not None:
                yield f"line {number}", value
            else:
                yield from _decode(line.rstrip(), number)
    elif head:
        start = "".join(dict(head).get(number, "\n") for number in range(1, head[-1][0] + 1))
        yield from _decode(start + text.read(), 1)


def _lines(text: TextIO) -> Iterator[str]:
    """A line is cut off just past the limit."""
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(2**20)


def _is_json_lines(head: list[str]) -> bool:
    """Whether the first line stands alone, or the second, since the first may be cut short."""
    return any(
        line.startswith("{")
        and not following.lstrip().startswith((",", "]", "}"))
        and (len(line) > MAX_LINE_CHARACTERS or _is_whole(line))
        for line, following in itertools.islice(itertools.pairwise([*head, ""]), 2)
    )


def _is_whole(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _decode(source: str, line: int) -> Iterator[tuple[str, Any]]:
    """The values that follow one another in `source`, which starts at `line`."""
    start = end = 0
    try:
        require_utf8(source)
        while found := _FILLED.search(source, end):
            line += source.count("\n", start, found.start())
            start = found.start()
            value, end = json.JSONDecoder().raw_decode(source, start)
            if isinstance(value, list):
                yield from ((f"line {line}, item {n}", each) for n, each in enumerate(value, 1))
            else:
                yield f"line {line}", value
    except InvalidInputError as error:
        line += re.split(r"[\udc80-\udcff]", source, maxsplit=1)[0].count("\n")
        yield f"line {line}", error
    except json.JSONDecodeError as error:
        line += source.count("\n", start, error.pos)
        rest = source[error.pos : error.pos + 20]
        where = f"before {rest!r}" if rest else "at the end"
        cause = error.msg.removesuffix(" at")
        yield f"line {line}", InvalidInputError(f"not valid JSON {where}: {cause}")
    except (ValueError, RecursionError) as error:
        yield f"line {line}", InvalidInputError(f"not valid JSON: {error}")
