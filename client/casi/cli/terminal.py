"""Users' text and progress on a terminal. rich is slow to import, so it loads on first use."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from casi.errors import CasiError

if TYPE_CHECKING:
    from rich.console import Console


_HARMLESS = "\u00a0\u200c\u200d\u3000"  # spaces and joiners that ordinary writing needs
_GAP = "  "
_NARROWEST_TEXT = 12


def printable(text: str) -> str:
    """`text` on one line, with escapes and other control characters spelt out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _HARMLESS else repr(char)[1:-1] for char in text
    )


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Ends a command that raises a `CasiError` with its message, not a traceback."""
    try:
        yield
    except CasiError as error:
        raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None


def console() -> Console:
    """Standard output, where strings are never read as markup. Pass users' through `printable`."""
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the users' letters
        sys.stdout.reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() else 120
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_columns(out: Console, rows: Sequence[Sequence[str]], text_column: int) -> None:
    """A header and rows, aligned to the right but for one column, which folds to fit the screen.

    rich's own table takes several times as long to draw as a group takes to read and assign.
    """
    from rich.cells import cell_len
    from rich.segment import Segment, Segments
    from rich.style import Style
    from rich.text import Text

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    excess = sum(widths) + len(_GAP) * (len(widths) - 1) - out.width
    room = min(widths[text_column], max(widths[text_column] - excess, _NARROWEST_TEXT))
    widths[text_column] = room

    def lines(row: Sequence[str]) -> Iterator[str]:
        pieces = [row[text_column]]
        if cell_len(pieces[0]) > room:
            pieces = [each.plain.rstrip() for each in Text(pieces[0]).wrap(out, room)]
        cells = [
            " " * (width - cell_len(cell)) + cell for cell, width in zip(row, widths, strict=True)
        ]
        for piece in pieces:
            cells[text_column] = piece + " " * (room - cell_len(piece))
            yield _GAP.join(cells).rstrip() + "\n"
            cells = [" " * width for width in widths]

    header, *body = ("".join(lines(row)) for row in rows)
    shown = [Segment(header, Style(bold=True)), Segment("".join(body) + "\n")]
    out.print(Segments(shown), crop=False)


@contextlib.contextmanager
def progress(
    label: str, total: int | None, *, hidden: bool = False
) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal. Gives a setter of the amount done."""
    if hidden or not sys.stderr.isatty():
        yield lambda done: None
        return

    from rich.console import Console
    from rich.progress import Progress

    # Output to the same terminal is printed above the bar. Output to a file must stay there.
    with Progress(
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
