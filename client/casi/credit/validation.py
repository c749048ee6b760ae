"""The candidate lists of several snapshots, end to end, checked as a whole."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from casi import limits
from casi.credit.keys import Words, key_spans, key_words, representatives
from casi.credit.snapshot import Attachments, Snapshot
from casi.credit.subsets import Floats, Indexes
from casi.errors import InvalidInputError
from casi.options import Fusion

_FUSION_HINT = (
    '; if these are each retriever\'s own scores, set the option fusion to "max" or "rrf"'
)


@dataclass(frozen=True)
class Entries:
    """One entry for each time that an action lists a candidate."""

    counts: Indexes
    """(rollouts, actions)"""
    starts: Indexes
    """Each rollout's first entry."""
    rollouts: Indexes
    words: Words
    candidates: Indexes
    """The entry that stands for this one's candidate."""
    scores: Floats
    values: Floats
    """Like `scores`, zero where the column was left out."""


def read_entries(snapshots: Sequence[Snapshot], fusion: Fusion) -> Entries:
    """Joins snapshots with equal numbers of actions, refusing any that contradicts itself."""
    counts = np.array([snapshot.counts for snapshot in snapshots], np.intp)
    sizes = counts.sum(axis=1)
    starts = sizes.cumsum() - sizes
    rollouts = np.arange(len(snapshots)).repeat(sizes)

    def refuse(entry: int, problem: str) -> NoReturn:
        rollout = rollouts[entry]
        place = snapshots[rollout].candidate_place(entry - starts[rollout])
        raise InvalidInputError(f"{place}: {problem}")

    packed_keys = b"".join([snapshot.packed_keys for snapshot in snapshots])
    offsets, lengths = key_spans(packed_keys)
    _check_key_counts(snapshots, sizes, offsets)
    for entry in _first(lengths == 0):
        refuse(entry, "the key is empty")
    words = key_words(packed_keys, offsets, lengths)
    candidates = representatives(words, rollouts)

    scores = _join([snapshot.scores for snapshot in snapshots], sizes)
    values = _join([snapshot.values for snapshot in snapshots], sizes)
    for entry in _first(~np.isfinite(scores)):
        refuse(entry, _out_of_range("rank_score", scores[entry], "finite"))
    for entry in _first(~(np.abs(values) <= limits.MAX_MAGNITUDE)):
        refuse(entry, _out_of_range("value", values[entry], f"within ±{limits.MAX_MAGNITUDE}"))
    for entry in _first(values != values.take(candidates)):
        refuse(entry, f"two values, {values[entry]} and {values[candidates[entry]]}")
    if fusion == "none":
        for entry in _first(scores != scores.take(candidates)):
            both = f"{scores[entry]} and {scores[candidates[entry]]}"
            refuse(entry, f"two rank_scores, {both}{_FUSION_HINT}")
    for snapshot, start in zip(snapshots, starts.tolist(), strict=True):
        for name, attachments in (("texts", snapshot.texts), ("payloads", snapshot.payloads)):
            if attachments:
                own = candidates[start : start + len(attachments.indexes)] - start
                for entry in _disagreements(attachments, own):
                    refuse(start + entry, f"two different {name}")
    return Entries(counts, starts, rollouts, words, candidates, scores, values)


def check_work(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise InvalidInputError(
            f"the group is too much work: its {what} pass the limit of {limit:,}; send "
            "fewer rollouts, actions or candidates, or use the backend pr_filter"
        )


def _out_of_range(name: str, number: float, allowed: str) -> str:
    if np.isnan(number):
        return f"the {name} is missing (nan); give it a number, or leave the candidate out"
    return f"{name} must be {allowed if np.isfinite(number) else 'finite'}, not {number}"


def _disagreements(attachments: Attachments[Any], candidates: Indexes) -> list[int]:
    """An entry that leaves its attachment out disagrees with none."""
    highest = np.full(len(candidates), -1)
    np.maximum.at(highest, candidates, attachments.indexes)
    return _first((attachments.indexes != highest[candidates]) & (attachments.indexes >= 0))


def _check_key_counts(snapshots: Sequence[Snapshot], sizes: Indexes, offsets: Indexes) -> None:
    lengths = [len(snapshot.packed_keys) for snapshot in snapshots]
    before = offsets.searchsorted(list(itertools.accumulate(lengths, initial=0)))
    found = before[1:] - before[:-1]
    for rollout in _first(found != sizes):
        raise InvalidInputError(
            f"rollout {snapshots[rollout].index}: {found[rollout]} keys for {sizes[rollout]} "
            "candidates; there must be one each, and a key may not contain U+0000"
        )


def _join(columns: list[Floats | None], sizes: NDArray[np.intp]) -> Floats:
    return np.concatenate(
        [np.zeros(sizes[i]) if column is None else column for i, column in enumerate(columns)]
    )


def _first(faults: NDArray[np.bool_]) -> list[int]:
    """The place of the first fault, if there is one."""
    return [int(faults.argmax())] if faults.any() else []
