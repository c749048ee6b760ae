"""Splits an episode's token ids into the policy's turns, each with the text that follows it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.errors import InvalidInputError
from casi.tokens.advantages import checked_integers, checked_mask
from casi.tokens.decoding import Decoded, Decoder, Ids, Range
from casi.tokens.outputs import outputs_in
from casi.tokens.reasoning import without_reasoning

_LONGEST_REPEAT = 4
_SEAM = 12  # tokens that may differ where a prompt ends
_TURN_ENDING = 64  # the characters by which a turn is known when a later prompt repeats it


@dataclass(slots=True, eq=False)
class TokenRow:
    """One sequence: perhaps a prompt, the policy's turns and their output, and perhaps padding."""

    ids: Ids
    kept: NDArray[np.bool_]
    runs: list[Range]
    """Where `kept` is true."""

    @classmethod
    def checked(cls, ids: ArrayLike, mask: ArrayLike | None) -> TokenRow:
        tokens = checked_integers(ids, "token ids")
        kept = np.ones(len(tokens), bool) if mask is None else checked_mask(mask)
        if kept.shape != tokens.shape:
            raise InvalidInputError(f"the mask has shape {kept.shape}, for {len(tokens)} token ids")
        if tokens[kept].view(np.uint64).max(initial=0) >> 32:
            raise InvalidInputError("a token id is out of range; mask any padding")
        return cls(tokens, kept, runs_in(kept))

    @property
    def prompt(self) -> Ids:
        """What comes before the first turn, with any padding."""
        return self.ids[: self.runs[0][0] if self.runs else 0]


@dataclass(slots=True, eq=False)
class PolicyTurn:
    """An unbroken run of tokens that the policy wrote. An action cannot straddle two."""

    start: int
    end: int
    written: Decoded
    shown: str
    """The masked text that follows it."""
    answered: bool
    """Tool output or another turn follows it."""


def runs_in(kept: NDArray[np.bool_]) -> list[Range]:
    padded = np.zeros(len(kept) + 2, bool)
    padded[1:-1] = kept
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def turns_in(rows: Sequence[TokenRow], decoder: Decoder) -> list[PolicyTurn]:
    """An episode's turns, placed as if its rows were laid end to end."""
    starts = itertools.accumulate((len(row.ids) for row in rows), initial=0)
    written = [(at, row) for at, row in zip(starts, rows, strict=False) if row.runs]
    turns = []
    for (at, row), later in itertools.zip_longest(written, written[1:]):
        last = row.runs[-1][1]
        ids = row.ids[: last + len(unpadded(row.ids[last:][::-1], decoder.special_ids))]
        for (start, end), texts in zip(row.runs, decoder.turns(ids, row.runs), strict=True):
            turns.append(PolicyTurn(at + start, at + end, *texts, True))
        if not outputs_in(turns[-1].shown):
            turns[-1].answered = bool(later)
            if later:
                turns[-1].shown = _added_by_prompt(row, later[1], decoder)
    return turns


def in_order_written(rows: Sequence[TokenRow]) -> list[int]:
    """The order of an episode's rows: that of their prompts, if each holds the one before."""
    prompts = [_after_first_run(row.prompt) for row in rows]  # short of a token, if not padded
    order = sorted(range(len(rows)), key=lambda index: len(prompts[index]))
    extends = all(
        0 < len(prompts[earlier]) < len(prompts[later]) - 1
        and _repeats(rows[later].prompt.tobytes(), prompts[earlier], rows[earlier])
        for earlier, later in itertools.pairwise(order)
    )
    return order if extends else list(range(len(rows)))


def unpadded(ids: Ids, special_ids: Container[int] = ()) -> Ids:
    """Without the run of one token that it starts with, unless that could be text, as "..." is."""
    rest = _after_first_run(ids)
    is_short = len(rest) and len(ids) - len(rest) <= _LONGEST_REPEAT
    return ids if is_short and ids[0] > 0 and ids[0] not in special_ids else rest


def _repeats(later: bytes, prompt: Ids, row: TokenRow) -> bool:
    """A template that drops reasoning also drops the end of a prompt that opened it."""
    end = row.runs[-1][1]
    _, found, rest = later.partition(prompt[: max(len(prompt) - _SEAM, 1)].tobytes())
    ending = row.ids[end - _SEAM // 2 : end - 1].tobytes()
    return prompt.tobytes() in later or bool(found and ending and ending in rest)


def _after_first_run(ids: Ids) -> Ids:
    """What is surely no padding."""
    return ids[(len(ids) and (ids != ids[0]).argmax()) or len(ids) :]


def _added_by_prompt(row: TokenRow, later: TokenRow, decoder: Decoder) -> str:
    """What the next row's prompt shows after this row's last turn.

    The prompt may repeat the whole row, or rewrite it, as templates that drop reasoning do, or
    replace it with a summary.
    """
    start, end = row.runs[-1]
    prompt, history = (
        decoder.text(unpadded(later.prompt)),
        decoder.text(_after_first_run(row.ids[:end])),
    )
    if history and history in prompt:
        return prompt.partition(history)[2]
    ending = without_reasoning(decoder.text(row.ids[start : end - 1])).strip()[-_TURN_ENDING:]
    if ending and ending in prompt:
        return prompt.rpartition(ending)[2].removeprefix(decoder.text(row.ids[end - 1 : end]))
    known = set(decoder.text(row.ids).splitlines())
    return "\n".join(line for line in prompt.splitlines() if line not in known)
