"""A budget as Redis stores it. Later releases must keep reading this format."""

from __future__ import annotations

import re
from dataclasses import dataclass

_RECORD = re.compile(rb"(-|\d{1,20}) (\d{1,20}) (\d{1,20}) (\d{1,20})")


@dataclass(frozen=True)
class Record:
    """All but `total` only grow, so two copies can be merged without knowing which is newer."""

    total: int | None = None
    """None if the run has the server's default."""
    set_at: int = 0
    """When `total` was set, in milliseconds by Redis's clock."""
    charged: int = 0
    refunded: int = 0
    """Charges for calls that were never made, and those from before a deletion."""

    @classmethod
    def parse(cls, text: bytes) -> Record | None:
        if not (match := _RECORD.fullmatch(text)):
            return None
        total, *counts = match.groups()
        return cls(None if total == b"-" else int(total), *map(int, counts))

    def __str__(self) -> str:
        total = "-" if self.total is None else self.total
        return f"{total} {self.set_at} {self.charged} {self.refunded}"

    @property
    def spent(self) -> int:
        return self.charged - self.refunded

    @property
    def deleted(self) -> bool:
        """A deleted budget keeps its record, so that no older copy can bring it back."""
        return self.total is None and self.set_at > 0

    def merge(self, other: Record) -> Record:
        older, newer = (other, self) if self.set_at > other.set_at else (self, other)
        forgiven = older.charged if newer.deleted and newer.set_at > older.set_at else 0
        charged = max(self.charged, other.charged)
        refunded = max(self.refunded, other.refunded, forgiven)
        return Record(newer.total, newer.set_at, charged, refunded)
