"""One turn of a block of rollouts, as a method sees it before any subset is valued."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from casi.credit.estimation.sample_plan import Overlap
from casi.credit.pools import rank_pools
from casi.credit.rules import Rules
from casi.credit.snapshot import Snapshot, digest
from casi.credit.subsets import Floats, Masks, Turn, every_subset
from casi.credit.table import Table
from casi.errors import InvalidInputError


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

    @functools.cached_property
    def twins(self) -> list[tuple[int, ...]]:
        """For each rollout and action: the first action identical to it."""
        packed = np.ascontiguousarray(self.scores).view(f"V{8 * self.scores.shape[2]}")[..., 0]
        return [tuple(map(actions.index, actions)) for actions in packed.tolist()]

    def alike_rows(self) -> Iterable[list[int]]:
        """Sets of rollouts whose empty and identical actions are in the same places."""
        alike: dict[object, list[int]] = defaultdict(list)
        for row, empty in enumerate((self.scores.max(axis=2) == -np.inf).tolist()):
            alike[self.twins[row], tuple(empty)].append(row)
        return alike.values()

    def overlap(self, row: int) -> Overlap:
        scores = self.scores[row, :, : max(self.table.widths[row], 1)]
        return Overlap(
            found=scores > -np.inf,
            scores=scores,
            values=self.table.values[row, : scores.shape[1]],
            twins=np.array(self.twins[row]),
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
        high, low = divmod(self.rules.options.seed % 2**64, 2**32)
        words = [low, high] if high else [low]
        words += digest(self._snapshot(row).packed_keys)
        words += [self.turn.start] if self.turn.start else []
        # NumPy takes several times as long to read a list.
        return np.random.default_rng(np.array(words, np.uint32))

    @contextlib.contextmanager
    def placing_errors(self, row: int) -> Iterator[None]:
        try:
            yield
        except InvalidInputError as error:
            raise self.refusal(row, error) from None

    def refusal(self, row: int, problem: object) -> InvalidInputError:
        snapshot = self._snapshot(row)
        is_whole = self.turn.size == self.table.actions
        action = self.table.start + self.turn.start - self.table.is_window
        turn = "" if is_whole else f", turn {snapshot.turns[action]}"
        return InvalidInputError(f"rollout {snapshot.index}{turn}: {problem}")

    def _snapshot(self, row: int) -> Snapshot:
        return self.snapshots[int(self.table.positions[row])]
