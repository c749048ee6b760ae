"""One turn of a block of rollouts, as a method sees it before any subset is valued."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from casi.errors import InvalidInputError
from casi_server.credit.estimation import Overlap
from casi_server.credit.pools import rank_pools
from casi_server.credit.rules import Rules
from casi_server.credit.snapshot import Snapshot, digest
from casi_server.credit.subsets import Floats, Masks, Turn, every_subset
from casi_server.credit.table import Table


@dataclass(frozen=True)
class TurnTable:
    """Its actions and masks are the turn's own: action 0 is the turn's first."""

    table: Table
    turn: Turn
    snapshots: Sequence[Snapshot]
    """All that were tabulated."""
    rules: Rules

    def __len__(self) -> int:
        return len(self.table.positions)

    @functools.cached_property
    def scores(self) -> Floats:
        """As the table's, less the finds that change no pool once the earlier turns are in it."""
        scores = self.table.scores[:, self.turn.actions] + 0.0
        if self.turn.start and self.table.fusion != "rrf":
            earlier = self.table.scores[:, : self.turn.start].max(axis=1, keepdims=True)
            scores[scores <= earlier] = -np.inf
        return scores

    def overlap(self, row: int) -> Overlap:
        scores = self.scores[row, :, : max(self.table.widths[row], 1)]
        first_like: dict[bytes, int] = {}
        twins = [first_like.setdefault(each.tobytes(), i) for i, each in enumerate(scores)]
        return Overlap(
            found=scores > -np.inf,
            scores=scores,
            twins=np.array(twins),
            repeats_count=self.table.fusion == "rrf",
            identify=functools.partial(self.name_pools, row),
        )

    def name_pools(self, row: int, masks: Masks) -> list[bytes]:
        """Equal names have equal values. The pool of the earlier turns alone is named b""."""
        table = self.table.take(slice(row, row + 1))
        names = []
        for pools in rank_pools(table, self.turn.lift(np.append(every_subset(0), masks))):
            seen = pools.ranked[0] if self.rules.sees_scores else pools.columns[0]
            for pool, size in zip(seen, pools.present[0].sum(axis=1).tolist(), strict=True):
                names.append(digest(pool[:size].tobytes()))
        return [b"" if name == names[0] else name for name in names[1:]]

    def generator(self, row: int) -> np.random.Generator:
        """With the seed alone, all rollouts would share their orders, and so their errors.

        The values stay out of it, so that their unit does not matter.
        """
        keys = digest(self._snapshot(row).packed_keys)
        later = [self.turn.start] if self.turn.start else []
        return np.random.default_rng([self.rules.options.seed % 2**64, *keys, *later])

    def refusal(self, row: int, problem: object) -> InvalidInputError:
        snapshot = self._snapshot(row)
        is_whole = self.turn.size == self.table.actions
        turn = "" if is_whole else f", turn {snapshot.turns[self.turn.start]}"
        return InvalidInputError(f"rollout {snapshot.index}{turn}: {problem}")

    def _snapshot(self, row: int) -> Snapshot:
        return self.snapshots[int(self.table.positions[row])]
