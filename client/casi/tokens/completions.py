"""Reads generated token ids: which actions they spell, and which action each token belongs to.

Text is never tokenised again, because that does not always give back the ids that were generated.
"""

from __future__ import annotations

import itertools
import numbers
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.limits import MAX_ACTIONS
from casi.tokens.advantages import SHARED, checked_integers, checked_mask
from casi.tokens.finders import Finder, Span


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """One completion's actions, in the order written, and the owner of each of its tokens."""

    actions: list[str]
    owners: NDArray[np.int64]
    aligned: bool = True
    """False if invalid bytes hid where its tokens lie. They are then all shared."""
    excess_actions: int = 0
    """Actions past the most that a rollout may have. They are left as shared text."""

    def owners_in(self, snapshot: Sequence[Action]) -> NDArray[np.int64]:
        """The owners, as indexes into a snapshot whose actions have their texts as keys.

        Repeats pair up in order. An action that the snapshot lacks is shared text.
        """
        places = defaultdict(list)
        for index, action in reversed(list(enumerate(snapshot))):
            places[str(action.key).strip()].append(index)
        texts = map(str.strip, self.actions)
        indexes = [places[text].pop() if places[text] else SHARED for text in texts]
        return np.array([*indexes, SHARED], np.int64)[self.owners]


class CompletionReader:
    """Reads completions with a finder and a Hugging Face tokenizer, which must be a fast one.

    `stop_ids` are the tokens that end a turn, besides the tokenizer's `eos_token_id`.
    """

    def __init__(self, tokenizer: Any, find: Finder, *, stop_ids: Iterable[int] = ()) -> None:
        from tokenizers import Tokenizer  # here, so that `import casi` does not need it
        from tokenizers.decoders import DecodeStream

        self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not isinstance(self._tokenizer, Tokenizer):
            raise InvalidInputError(
                f"a {type(tokenizer).__name__} cannot say where its tokens lie; "
                "use a fast tokenizer, or a tokenizers.Tokenizer"
            )
        self._new_stream = DecodeStream
        self._find = find
        self._stop_ids = {*stop_ids, getattr(tokenizer, "eos_token_id", None)}

    def read(self, ids: ArrayLike, mask: ArrayLike | None = None) -> Completion:
        """Finds the actions in `ids`. Tool output and padding, whose `mask` is 0, are not read."""
        tokens = checked_integers(ids, "token ids")
        owners = np.full(len(tokens), SHARED, np.int64)
        actions: list[str] = []
        aligned, excess = True, 0
        for turn in _turns(len(tokens), mask):
            if ((tokens[turn] < 0) | (tokens[turn] >= 2**32)).any():
                raise InvalidInputError("a token id is out of range; mask any padding")
            spans, offsets = self._read_turn(tokens[turn].tolist())
            kept = spans[: MAX_ACTIONS - len(actions)]
            excess += len(spans) - len(kept)
            if offsets is None:
                aligned = False
            else:
                _claim(owners[turn], offsets, kept, first_owner=len(actions))
            actions.extend(span.text for span in kept)
        if not aligned:
            owners[:] = SHARED
        return Completion(actions, owners, aligned, excess)

    def _read_turn(self, ids: list[int]) -> tuple[list[Span], NDArray[np.int64] | None]:
        stopped = False
        while ids and ids[-1] in self._stop_ids:
            stopped = True
            ids.pop()
        text, offsets = self._decode(ids)
        spans = _checked_spans(self._find(text), text)
        return [span for span in spans if span.closed or stopped], offsets

    def _decode(self, ids: list[int]) -> tuple[str, NDArray[np.int64] | None]:
        """The text, and the number of its characters that are complete after each token."""
        step, tokenizer = self._new_stream(skip_special_tokens=False).step, self._tokenizer
        try:
            chunks = [step(tokenizer, token) or "" for token in ids]
        except Exception:  # a byte-fallback tokenizer raises a bare one on invalid UTF-8
            return tokenizer.decode(ids, skip_special_tokens=False), None
        return "".join(chunks), np.fromiter(map(len, chunks), np.int64, len(ids)).cumsum()


def find_actions(text: str, find: Finder) -> list[str]:
    """The texts of a rollout's actions, for a reward function that is given no token ids."""
    return [span.text for span in _checked_spans(find(text), text)[:MAX_ACTIONS]]


def _turns(length: int, mask: ArrayLike | None) -> list[slice]:
    """The unbroken runs of tokens that the policy wrote. An action cannot straddle two."""
    if mask is None:
        return [slice(0, length)]
    kept = checked_mask(mask)
    if kept.shape != (length,):
        raise InvalidInputError(f"the mask has shape {kept.shape}, for {length} token ids")
    edges = np.flatnonzero(np.diff(kept, prepend=False, append=False))
    return [slice(start, end) for start, end in edges.reshape(-1, 2)]


def _claim(
    owners: NDArray[np.int64], offsets: NDArray[np.int64], spans: Sequence[Span], first_owner: int
) -> None:
    """Gives each token to the first action that it overlaps.

    A token that ends inside a character adds no text. It goes with the token that completes it.
    """
    edges = np.unique(np.append(offsets, 0))
    for index, span in reversed(list(enumerate(spans, first_owner))):
        start = edges[edges.searchsorted(span.start, "right") - 1]
        first = offsets.searchsorted(start) + 1 if start else 0
        owners[first : offsets.searchsorted(span.end) + 1] = index


def _checked_spans(found: Iterable[Span | tuple[int, int]], text: str) -> list[Span]:
    spans = sorted((_checked_span(each, text) for each in found), key=lambda span: span.start)
    for earlier, later in itertools.pairwise(spans):
        if later.start < earlier.end:
            raise InvalidInputError(
                f"spans {earlier.start}:{earlier.end} and {later.start}:{later.end} overlap; "
                "a character belongs to one action at most"
            )
    return spans


def _checked_span(found: Span | tuple[int, int], text: str) -> Span:
    match found:
        case Span(numbers.Integral(), numbers.Integral(), str()):
            span = found
        case (numbers.Integral(), numbers.Integral()):
            span = Span(found[0], found[1], text[found[0] : found[1]])
        case _:
            raise InvalidInputError(f"a finder returns Spans or (start, end), not {found!r:.80}")
    if not 0 <= span.start < span.end <= len(text):
        raise InvalidInputError(
            f"span {span.start}:{span.end} is empty or out of range, in {len(text)} characters"
        )
    return span
