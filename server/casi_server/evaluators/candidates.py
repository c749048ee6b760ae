"""A batch's candidates as a user's evaluator or scorer sees them, and hashes of what it sees.

A hash is two 64-bit halves, each made of SplitMix64's finaliser. Like a fingerprint, it makes a
collision by chance negligible, and does not resist one that is crafted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from casi.credit.keys import key_spans, representatives
from casi.credit.snapshot import Attachments, Snapshot, digest
from casi.credit.subsets import Floats, Indexes
from casi.credit.table import Table
from casi.plugins.calls import CandidateTable
from casi_server.batches import Batch
from casi_server.store.cache import Ids

_WORD_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)

Hashes = NDArray[np.uint64]
"""(2, ...) With the halves apart, which NumPy is quicker at than at `Ids`."""


class BatchCandidates:
    """Has an entry for each time that one of the batch's actions lists a candidate."""

    def __init__(self, batch: Batch, *, with_values: bool) -> None:
        snapshots = batch.snapshots
        sizes = np.array([sum(snapshot.counts) for snapshot in snapshots], np.intp)
        self.starts = sizes.cumsum() - sizes
        self.rollouts = np.arange(len(sizes)).repeat(sizes)
        self._batch = batch
        packed = b"".join([snapshot.packed_keys for snapshot in snapshots])
        self._key_starts, self._key_lengths = key_spans(packed)
        self._key_bytes = np.frombuffer(packed + bytes(8), np.uint8)
        values = [snapshot.values if with_values else None for snapshot in snapshots]
        self._has_values = [column is not None for column in values]
        self._values = _joined(values, sizes, 0.0) + 0.0  # -0.0 is the same value as 0.0
        self._texts = _Attached(snapshots, [snapshot.texts for snapshot in snapshots], sizes)
        self._payloads = _Attached(snapshots, [snapshot.payloads for snapshot in snapshots], sizes)
        headings = [
            digest(prompt.digest + bytes([has_values, not each.texts, not each.payloads]))
            for each, prompt, has_values in zip(
                snapshots, batch.prompts, self._has_values, strict=True
            )
        ]
        self.headings = np.frombuffer(b"".join(headings), np.uint64).reshape(-1, 2).T
        """For each rollout, a hash of its prompt and of which columns it has."""

    def entries_of(self, table: Table) -> Indexes:
        """(rollouts, columns) An entry that lists each column's candidate."""
        entries: Indexes = table.entries + self.starts[table.positions, None]
        return entries

    def hashes(self, entries: Indexes) -> Hashes:
        """They differ if the heading, key, value, text or payload does."""
        hashes = self.headings.take(self.rollouts.take(entries), axis=1)
        self._mix_keys_into(hashes, entries)
        hashes = with_numbers(hashes, self._values.take(entries))
        for attached in (self._texts, self._payloads):
            attached.mix_into(hashes, entries)
        return hashes

    def table(self, entries: Indexes) -> CandidateTable:
        """For entries of one group, with one heading."""
        rollout = self.rollouts[entries[0]]
        prompt = self._batch.prompts[rollout]
        key_bytes = spans(self._key_starts.take(entries), self._key_lengths.take(entries) + 1)
        return CandidateTable(
            prompt.query,
            prompt.context,
            self._key_bytes.take(key_bytes).tobytes(),
            self._values.take(entries) if self._has_values[rollout] else None,
            self._texts.items(rollout, entries),
            self._payloads.items(rollout, entries),
        )

    def _mix_keys_into(self, hashes: Hashes, entries: Indexes) -> None:
        """One 8-byte word after another, for as long as each key lasts."""
        starts, left = self._key_starts.take(entries), self._key_lengths.take(entries)
        windows = np.ndarray(len(self._key_bytes) - 7, "<u8", self._key_bytes, strides=(1,))
        going: Indexes | slice = slice(None)
        while len(left):
            words = windows[starts] & _WORD_MASKS.take(left, mode="clip")
            hashes[:, going] = mixed(hashes[:, going] + words)
            if left.min() <= 8:
                longer = np.flatnonzero(left > 8)
                going = longer if isinstance(going, slice) else going.take(longer)
                starts, left = starts.take(longer), left.take(longer)
            starts, left = starts + 8, left - 8


class _Attached:
    """The texts, or the payloads."""

    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        columns: Sequence[Attachments[Any] | None],
        sizes: Indexes,
    ) -> None:
        self._columns = columns
        self._digests: NDArray[np.uint64] | None = None
        if any(columns):
            pairs = zip(snapshots, columns, strict=True)
            indexes = [_filled_in(each, column) if column else None for each, column in pairs]
            self._indexes = _joined(indexes, sizes, -1)
            digests = [
                column.digests.view(np.uint64)[own] if column else None
                for column, own in zip(columns, indexes, strict=True)
            ]
            self._digests = _joined(digests, sizes, np.zeros(2, np.uint64))

    def mix_into(self, hashes: Hashes, entries: Indexes) -> None:
        """A rollout without the column keeps its hashes, whatever else is in its batch."""
        if self._digests is not None:
            digests = self._digests.take(entries, axis=0).T
            np.copyto(hashes, mixed(hashes + digests), where=digests.any(axis=0))

    def items(self, rollout: int, entries: Indexes) -> list[Any] | None:
        if not (column := self._columns[rollout]):
            return None
        return list(map(column.items.__getitem__, self._indexes[entries].tolist()))


def _filled_in(snapshot: Snapshot, attachments: Attachments[Any]) -> Indexes:
    """Some of a candidate's entries may leave its text out. The others agree."""
    if attachments.indexes.min() >= 0:
        return attachments.indexes
    keys, indexes = snapshot.decoded_keys(), attachments.indexes.tolist()
    given = {key: index for key, index in zip(keys, indexes, strict=True) if index >= 0}
    return np.array([given.get(key, -1) for key in keys])


def _joined(columns: Sequence[NDArray[Any] | None], sizes: Indexes, filler: Any) -> NDArray[Any]:
    return np.concatenate(
        [
            np.full((size, *np.shape(filler)), filler) if column is None else column
            for column, size in zip(columns, sizes.tolist(), strict=True)
        ]
    )


def spans(starts: Indexes, lengths: Indexes) -> Indexes:
    """The ranges `starts[i] : starts[i] + lengths[i]`, end to end."""
    places: Indexes = (starts - lengths.cumsum() + lengths).repeat(lengths)
    places += np.arange(len(places))
    return places


def mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """In place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def with_numbers(hashes: Hashes, numbers: Floats) -> Hashes:
    return mixed(hashes + numbers.view(np.uint64))


def distinct(ids: Ids, groups: Indexes | None = None) -> tuple[Indexes, Indexes]:
    """One place for each distinct id, and each id's number among those.

    With `groups`, each place is in the first group that has the id, and they go group by group.
    """
    if groups is None:
        order = np.arange(len(ids))
        chosen = representatives(ids, np.zeros_like(order))
    else:
        order = groups.argsort(kind="stable")
        backwards, chosen = order[::-1], np.empty_like(order)  # since the last of equals is chosen
        chosen[backwards] = backwards[representatives(ids[backwards], np.zeros_like(order))]
    firsts = order.compress(chosen.take(order) == order)
    numbers = np.empty_like(order)
    numbers[firsts] = np.arange(len(firsts))
    return firsts, numbers.take(chosen)
