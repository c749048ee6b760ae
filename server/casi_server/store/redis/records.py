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
    """Charges whose reply was lost, so that the calls were never made."""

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

    def merge(self, other: Record) -> Record:
        newer = self if self.set_at > other.set_at else other
        charged, refunded = max(self.charged, other.charged), max(self.refunded, other.refunded)
        return Record(newer.total, newer.set_at, charged, refunded)
