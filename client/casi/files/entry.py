"""What every reader yields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from casi.errors import CasiError, InvalidInputError
from casi.groups import Group


@dataclass(slots=True)
class Entry:
    """A group of a file, or the error that stands in its place."""

    content: Group | InvalidInputError
    id: str
    place: str
    """Its line or row. `name_in` adds the file and the id."""
    progress: int = 0
    """How much of the input has been read: bytes of a file, or topics."""
    rollout_labels: Sequence[str] = ()
    """What a table calls each rollout, or its line in a log."""
    is_transcript: bool = False
    is_judged: bool = True
    """False for a log's question whose answer no passage can hold, such as "yes"."""

    def name_in(self, *file: str) -> Entry:
        """Completes the place, and puts it before the reader's error."""
        self.place = ", ".join([*file, self.place] + [f"group {self.id!r:.80}"] * bool(self.id))
        if isinstance(self.content, InvalidInputError):
            self.content = InvalidInputError(f"{self.place}: {self.content}")
        return self

    def locate(self, error: CasiError) -> str:
        """The message for an error of this entry, whether the reader's or the server's."""
        return str(error) if error is self.content else f"{self.place}: {error}"

    def rollout_label(self, index: int) -> str:
        return (self.rollout_labels[index] if self.rollout_labels else "") or str(index)
