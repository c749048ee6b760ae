"""Reads generated token ids: which actions they hold, and which action each token belongs to."""

from __future__ import annotations

import dataclasses
import functools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.limits import MAX_ACTIONS
from casi.tokens import reasoning
from casi.tokens.advantages import SHARED, checked_integers
from casi.tokens.calls import Range, locate, locate_queries
from casi.tokens.finders import Finder, Span, checked_spans, merged
from casi.tokens.turns import Decoded, Decoder, Turn, turns_in
from casi.tools import Call, ToolCalls

_SAMPLE_TOKENS = 256


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """One completion's actions, in the order written, and the owner of each of its tokens."""

    actions: list[str]
    owners: NDArray[np.int64]
    aligned: bool = True
    """False if invalid bytes hid where its tokens lie. They are then all shared."""
    excess_actions: int = 0
    """Actions past the most that a rollout may have. They are left as shared text."""
    turns: Sequence[int] | None = None
    """Each action's turn, if there is tool output. Only turns that hold an action are counted."""
    snapshot: Sequence[Action] = ()
    """What the actions found, if they were read from tool calls."""
    failed_calls: int = 0
    truncated_calls: int = 0
    unexplained_output: bool = False
    """It has tool output, but no action or other call that accounts for it."""
    sample: str = ""
    """If no token has an owner: how it starts, to show in a message."""

    def places_in(self, snapshot: Sequence[Action]) -> list[int]:
        """Each action's index in a snapshot whose actions have their texts as keys, or `SHARED`.

        Repeats pair up in order.
        """
        places = defaultdict(list)
        for index, action in reversed(list(enumerate(snapshot))):
            places[str(action.key).strip()].append(index)
        texts = map(str.strip, self.actions)
        return [places[text].pop() if places[text] else SHARED for text in texts]

    def owners_in(self, snapshot: Sequence[Action]) -> NDArray[np.int64]:
        """The owners, as indexes into a snapshot. An action that it lacks is shared text."""
        return np.array([*self.places_in(snapshot), SHARED], np.int64)[self.owners]


class _Written(NamedTuple):
    """An action, and where the policy wrote it."""

    text: str
    turn: Turn
    decoded: Decoded
    characters: Range | None
    found: Action | None = None


class CompletionReader:
    """Reads completions with a Hugging Face tokenizer, which must be a fast one.

    With a finder, the actions are what it finds in the text. With none, they are the searches among
    the tool calls that `read` is given. `stop_ids` are the tokens that end a turn, besides the
    tokenizer's `eos_token_id`.
    """

    def __init__(
        self, tokenizer: Any, find: Finder | None = None, *, stop_ids: Iterable[int] = ()
    ) -> None:
        self._decoder = Decoder(tokenizer, stop_ids)
        self._find = find

    def read(
        self,
        ids: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        calls: ToolCalls | None = None,
        prompt_ids: Sequence[int] | NDArray[np.int64] = (),
    ) -> Completion:
        """Finds the actions in `ids`. Tool output and padding, whose `mask` is 0, are not read.

        `prompt_ids` show whether the prompt has opened the policy's reasoning. Given both a finder
        and `calls`, only what it finds inside a call that succeeded is an action.
        """
        tokens = checked_integers(ids, "token ids")
        turns = turns_in(tokens, mask)
        by_turn = _calls_by_turn(calls or (), turns)
        if self._find is None:
            written = list(self._searches(tokens, by_turn))
        elif calls is None:
            written = list(self._found(self._find, tokens, turns, prompt_ids))
        else:
            written = list(self._found_in_calls(self._find, tokens, by_turn))
        kept = written[:MAX_ACTIONS]
        owners = _owners(len(tokens), kept)
        has_output = any(turn.answered for turn in turns)
        numbers = {turn: n for n, turn in enumerate(dict.fromkeys(each.turn for each in kept))}
        searches = [(turn, c) for turn, each in by_turn.items() for c in each if c.found]
        # Calls of other tools, and misspelt ones, explain their output. A search must be found.
        explained = bool(written or (by_turn and all(call.failed for _, call in searches)))
        return Completion(
            [each.text for each in kept],
            owners,
            aligned=all(each.decoded.offsets is not None for each in kept),
            excess_actions=len(written) - len(kept),
            turns=[numbers[each.turn] for each in kept] if has_output or searches else None,
            snapshot=[
                dataclasses.replace(each.found, key=each.text, turn=numbers[each.turn])
                for each in kept
                if each.found
            ],
            failed_calls=sum(call.failed for _, call in searches),
            truncated_calls=sum(call.truncated or not turn.answered for turn, call in searches),
            unexplained_output=has_output and not explained,
            sample="" if (owners != SHARED).any() or not turns else self._sample(tokens, turns[0]),
        )

    def _searches(
        self, tokens: NDArray[np.int64], by_turn: dict[Turn, list[Call]]
    ) -> Iterator[_Written]:
        for turn, decoded, call, place in self._located(tokens, by_turn):
            texts, places = [str(call)], [place]
            if len(call.found) > 1:
                texts = [str(action.key) for action in call.found]
                places = locate_queries(decoded.text, texts, place or (0, len(decoded.text)))
            for text, characters, found in zip(texts, places, call.found, strict=True):
                sendable = text.encode(errors="replace").decode()  # JSON can spell half an emoji
                # Output that did not fit in the completion was never read.
                read = found if turn.answered else Action()
                yield _Written(sendable, turn, decoded, characters, read)

    def _found_in_calls(
        self, find: Finder, tokens: NDArray[np.int64], by_turn: dict[Turn, list[Call]]
    ) -> Iterator[_Written]:
        for turn, decoded, call, place in self._located(tokens, by_turn):
            if place and turn.answered and not call.failed:
                for span in checked_spans(find, decoded.text):
                    if span.overlaps(*place):
                        yield _Written(span.text, turn, decoded, (span.start, span.end))

    def _located(
        self, tokens: NDArray[np.int64], by_turn: dict[Turn, list[Call]]
    ) -> Iterator[tuple[Turn, Decoded, Call, Range | None]]:
        for turn, calls in by_turn.items():
            if any(call.found for call in calls):
                decoded = self._decoder.decode(tokens[turn.start : turn.end].tolist())
                places = locate(decoded.text + decoded.ending, calls)
                for call, place in zip(calls, places, strict=True):
                    if call.found:
                        yield turn, decoded, call, place

    def _found(
        self,
        find: Finder,
        tokens: NDArray[np.int64],
        turns: list[Turn],
        prompt_ids: Sequence[int] | NDArray[np.int64],
    ) -> Iterator[_Written]:
        still_reasoning = False
        for turn in turns:
            before = self._decoder.tail(tokens[: turn.start] if turn.start else prompt_ids)
            decoded = self._decoder.decode(tokens[turn.start : turn.end].tolist())
            text, ending = decoded.text, decoded.ending
            opened = still_reasoning or reasoning.opens_reasoning(before)
            drafts, still_reasoning = reasoning.reasoning_in(text, opened)
            find_closed = functools.partial(_closed_by, ending, find) if ending else find
            if ending and still_reasoning:  # any stop token but a closing tag ends the message
                still_reasoning = checked_spans(find_closed, text) != checked_spans(find, text)
            for span in reasoning.actions_in(text, find_closed, drafts, turn.answered):
                if span.closed or ending or turn.answered:
                    yield _Written(span.text, turn, decoded, (span.start, span.end))

    def _sample(self, tokens: NDArray[np.int64], turn: Turn) -> str:
        decoded = self._decoder.decode(tokens[turn.start : turn.end][:_SAMPLE_TOKENS].tolist())
        return decoded.text + decoded.ending


def find_actions(text: str, find: Finder) -> list[str]:
    """The texts of a rollout's actions, for a reward function that is given no token ids."""
    drafts, _ = reasoning.reasoning_in(text)
    spans = reasoning.actions_in(text, find, drafts, answered=False)
    if drafts:
        spans = merged(spans, reasoning.shown_to_run(text, find))
    return [span.text for span in spans[:MAX_ACTIONS]]


def _closed_by(ending: str, find: Finder, text: str) -> list[Span]:
    """A stop token is no part of an action, but it can be an action's closing tag."""
    closed = [span for span in checked_spans(find, text + ending) if span.end <= len(text)]
    return merged(checked_spans(find, text), closed)


def _calls_by_turn(calls: Iterable[Call], turns: list[Turn]) -> dict[Turn, list[Call]]:
    """A call belongs to the last turn that began before it was made."""
    starts = [turn.start for turn in turns]
    by_turn: dict[Turn, list[Call]] = {}
    for call in sorted(calls, key=lambda call: call.position):
        if call.fault:
            raise InvalidInputError(call.fault)
        # A search that came before the policy's first token is no action of the policy's.
        if begun := bisect_left(starts, call.position):
            by_turn.setdefault(turns[begun - 1], []).append(call)
    return by_turn


def _owners(length: int, actions: Sequence[_Written]) -> NDArray[np.int64]:
    """Gives each token to the first action that it overlaps."""
    owners = np.full(length, SHARED, np.int64)
    if all(each.decoded.offsets is not None for each in actions):
        for index, (_, turn, decoded, characters, _) in reversed(list(enumerate(actions))):
            if characters:
                first, end = decoded.tokens_of(*characters)
                owners[turn.start : turn.end][first:end] = index
    return owners
