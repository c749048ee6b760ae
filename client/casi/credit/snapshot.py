"""One rollout's actions and candidates, and the fingerprint that names them."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from casi.credit.subsets import Floats, Turn, split_turns

DIGEST_BYTES = 16
FLOAT32_EPSILON = 2.0**-23
_GRADES = frozenset(range(-10, 11))

Item = TypeVar("Item", str, bytes)


@dataclass(frozen=True, slots=True)
class Attachments(Generic[Item]):
    """A rollout's texts or payloads, as an index for each candidate into its group's distinct ones.

    Index -1 means none. It selects the last item and digest, which are empty.
    """

    indexes: NDArray[np.intp]
    items: Sequence[Item]
    digests: NDArray[np.uint8]


@dataclass(slots=True)
class Snapshot:
    """Candidates in columns of equal length, action after action. Never changed once made."""

    index: int
    """The rollout's place in its group."""
    action_keys: Sequence[str]
    counts: list[int]
    packed_keys: bytes
    scores: Floats | None
    """Zero for the actions in `unscored`."""
    unscored: Sequence[int]
    values: Floats | None
    texts: Attachments[str] | None
    payloads: Attachments[bytes] | None
    turns: tuple[int, ...] = ()
    """Each action's turn number, never falling; or none."""
    value_epsilon: float = 0.0
    """The machine epsilon of the type that the values were given in, if narrower than a double."""

    def rounding(self) -> float:
        """The share of a value that may be rounding. Relevance grades are exact in any type."""
        if not self.value_epsilon or self.values is None:
            return 0.0
        return 0.0 if _GRADES.issuperset(self.values.tolist()) else self.value_epsilon

    def split_turns(self) -> tuple[Turn, ...]:
        return split_turns(len(self.counts), self.turns)

    def decoded_keys(self) -> list[str]:
        return self.packed_keys.decode().split("\0")[:-1]

    def action_place(self, action: int) -> str:
        label = f" ({self.action_keys[action]!r:.80})" if self.action_keys else ""
        return f"rollout {self.index}, action {action}{label}"

    def candidate_place(self, entry: int) -> str:
        action = int(np.searchsorted(np.cumsum(self.counts), entry, side="right"))
        return f"{self.action_place(action)}, candidate {self.decoded_keys()[entry]!r:.200}"


def were_float32(values: Floats) -> NDArray[np.bool_]:
    """For each row, whether a value was widened from float32, as by `tolist` or a file.

    Such a value ends after 24 bits, which a double hardly ever does unless it is exact: a whole
    number, or a fraction as short as 0.75.
    """
    last_bits = values.view(np.uint64) << np.uint64(23)  # those after the first 12
    widened = (last_bits != 0) & (last_bits << np.uint64(12) == 0) & (values != np.floor(values))
    return np.logical_or.reduce(widened, axis=1)  # type: ignore[no-any-return]


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def fingerprint(snapshot: Snapshot) -> bytes:
    """XXH3-128 of the encoding that docs/internals.md gives."""
    columns = (
        snapshot.scores,
        snapshot.values,
        snapshot.texts.digests[snapshot.texts.indexes] if snapshot.texts else None,
        snapshot.payloads.digests[snapshot.payloads.indexes] if snapshot.payloads else None,
        np.array(snapshot.turns, "<u4") if snapshot.turns else None,
    )
    present = unscored = 0
    for action in snapshot.unscored:
        unscored |= 1 << action
    parts: list[Any] = [snapshot.packed_keys]
    for bit, column in enumerate(columns):
        if column is not None:
            present |= 1 << bit
            parts.append(column)
    actions = len(snapshot.counts)
    bits = unscored.to_bytes(max(-(-actions // 8), 8), "little")
    header = struct.pack(
        f"<6sB{len(bits)}sI{actions}I", b"casi/1", present, bits, actions, *snapshot.counts
    )
    return xxhash.xxh3_128_digest(b"".join([header, *parts]))
