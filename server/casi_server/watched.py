"""Settings in files that an operator replaces while the server runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from casi.errors import InvalidInputError

T = TypeVar("T")

log = structlog.get_logger()


class Watched(Generic[T]):
    """What `load` makes of some files. Only at the start is a bad file an error."""

    def __init__(self, files: Sequence[Path], load: Callable[[], T]) -> None:
        self._files, self._load = files, load
        self._contents = self._read()
        self.latest = load()

    def refresh(self) -> T:
        """A file that is bad, or half written, leaves the last good value in force."""
        if (contents := self._read()) != self._contents:
            self._contents, files = contents, list(map(str, self._files))
            try:
                self.latest = self._load()
            except InvalidInputError as error:
                log.error("changed files ignored", files=files, reason=str(error))
            else:
                log.info("changed files loaded", files=files)
        return self.latest

    def _read(self) -> list[bytes] | None:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return None
