"""Reads generated token ids: which actions they hold, and which action each token belongs to."""

from __future__ import annotations

import functools
import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.limits import MAX_ACTIONS, MAX_MASK_ACTIONS, MAX_TURN_ACTIONS
from casi.retrieval import well_formed
from casi.tokens import reasoning
from casi.tokens.advantages import SHARED
from casi.tokens.calls import Place, locate, locate_queries
from casi.tokens.decoding import Decoded, Decoder, Ids, Range
from casi.tokens.finders import Finder, Span, checked_spans, merged
from casi.tokens.outputs import Splitter, outputs_in, question_in, turn_action
from casi.tokens.shown import as_shown, shows_a_stray
from casi.tokens.turns import PolicyTurn, TokenRow, turns_in, unpadded
from casi.tools import ToolCall

_CallsByTurn = dict[PolicyTurn, list[ToolCall]]

_SAMPLE_CHARACTERS = 1000
_TAIL_TOKENS = 48  # enough for the longest mark that opens reasoning, a byte at a time


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """One completion's actions, in the order written, and the owner of each of its tokens."""

    actions: list[str]
    owners: NDArray[np.int64]
    excess_actions: int = 0
    """Actions past the most that a turn or a rollout may have. They are left as shared text."""
    turns: Sequence[int] | None = None
    """Each action's turn, if there is tool output. Only turns that hold an action are counted."""
    snapshot: Sequence[Action] = ()
    """What the actions found, if that was read from tool calls or from their output."""
    failed_calls: int = 0
    truncated_calls: int = 0
    unexplained_outputs: int = 0
    """Turns with output after them, but no action or recorded call that accounts for it."""
    sample: str = ""
    """If no token has an owner: how it starts, to show in a message."""
    shown: Sequence[str] = ()
    """By turn, the text that followed it, if the actions' results are yet to be checked."""
    origin: Literal["passages", "outputs", "scores"] = "passages"
    """What the snapshot's candidates are: passages, whole outputs, or the user's own numbers."""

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
        if [action.key for action in snapshot] == self.actions:
            return self.owners
        return np.array([*self.places_in(snapshot), SHARED], np.int64)[self.owners]


@dataclass(slots=True)
class _Written:
    """An action, and which of its turn's tokens wrote it."""

    text: str
    turn: PolicyTurn
    tokens: Range | None
    found: Action | None = None
    """A copy of its own, which is given its key and turn."""


class CompletionReader:
    """Reads completions with the policy's tokenizer.

    The actions are what the finder finds in the text, or the searches among the tool calls that
    `read` is given. Both need a fast Hugging Face tokenizer. With neither, each turn that has
    output is one action. `stop_ids` are the tokens that end a turn, besides `eos_token_id`.
    """

    def __init__(
        self, tokenizer: Any, find: Finder | None = None, stop_ids: Iterable[int] = ()
    ) -> None:
        self.tokenizer = tokenizer
        self._decoder = Decoder(tokenizer, stop_ids)
        self._find = find

    def read(
        self,
        ids: ArrayLike,
        mask: ArrayLike | None = None,
        calls: Iterable[ToolCall] | None = None,
        prompt_ids: Sequence[int] | Ids = (),
    ) -> Completion:
        """Finds the actions in `ids`, but not in tool output or padding, whose `mask` is 0.

        `prompt_ids` show whether the prompt has opened the policy's reasoning. Given both a finder
        and `calls`, only what it finds inside a call that succeeded is an action.
        """
        return self.read_rows([TokenRow.checked(ids, mask)], calls, prompt_ids)

    def read_rows(
        self,
        rows: Sequence[TokenRow],
        calls: Iterable[ToolCall] | None = None,
        prompt_ids: Sequence[int] | Ids = (),
        split: Splitter | None = None,
    ) -> Completion:
        """As `read`, for an episode's rows. Owners and calls' positions run through them all."""
        if self._find is None and calls is None:
            return self.read_outputs(rows, split)
        self._decoder.check_it_can_place()
        turns = turns_in(rows, self._decoder)
        by_turn = _calls_by_turn(calls or (), turns)
        if self._find is None:
            written = _searches(by_turn)
        elif calls is None:
            written = self._found(self._find, rows, turns, prompt_ids)
        else:
            written = _found_in_calls(self._find, by_turn)
        return _completion(rows, turns, list(written), by_turn, "passages")

    def read_outputs(self, rows: Sequence[TokenRow], split: Splitter | None = None) -> Completion:
        """Reads an episode whose calls nobody recorded: a turn found the text that follows it."""
        turns = turns_in(rows, self._decoder)
        if self._find is None:
            written = [_whole(turn, split) for turn in turns if turn.answered]
        else:
            self._decoder.check_it_can_place()
            asked = itertools.groupby(self._found(self._find, rows, turns, ()), lambda e: e.turn)
            written = [e for turn, own in asked if turn.answered for e in _answered([*own], split)]
        return _completion(rows, turns, written, {}, "passages" if split else "outputs")

    def question_in(self, row: TokenRow) -> str:
        """The user's last message in the row's prompt, or all of a prompt that is no chat."""
        return question_in(self._decoder.text(unpadded(row.prompt)))

    def _found(
        self,
        find: Finder,
        rows: Sequence[TokenRow],
        turns: list[PolicyTurn],
        prompt_ids: Sequence[int] | Ids,
    ) -> Iterator[_Written]:
        tokens, still_reasoning = np.concatenate([row.ids for row in rows]), False
        for turn in turns:
            before = (tokens[: turn.start] if turn.start else prompt_ids)[-_TAIL_TOKENS:]
            context = self._decoder.text(np.array([int(token) for token in before], np.int64))
            text, ending = turn.written.text, turn.written.ending
            opened = still_reasoning or reasoning.opens_reasoning(context)
            drafts, still_reasoning = reasoning.reasoning_in(text, opened)
            find_closed = functools.partial(_closed_by, ending, find) if ending else find
            if ending and still_reasoning:  # any stop token but a closing tag ends the message
                still_reasoning = checked_spans(find_closed, text) != checked_spans(find, text)
            for span in reasoning.actions_in(text, find_closed, drafts, turn.answered):
                if span.closed or ending or turn.answered:
                    yield _Written(span.text, turn, turn.written.tokens_of(span.start, span.end))


def find_actions(text: str, find: Finder) -> list[str]:
    """The texts of a rollout's actions, for a reward function that is given no token ids."""
    drafts, _ = reasoning.reasoning_in(text)
    spans = reasoning.actions_in(text, find, drafts, answered=False)
    if drafts:
        spans = merged(spans, reasoning.shown_to_run(text, find))
    is_agent = len(spans) > MAX_MASK_ACTIONS and reasoning.shown_to_run(text, find)
    return [span.text for span in spans[: MAX_ACTIONS if is_agent else MAX_MASK_ACTIONS]]


def _closed_by(ending: str, find: Finder, text: str) -> list[Span]:
    """A stop token is no part of an action, but it can be an action's closing tag."""
    closed = [span for span in checked_spans(find, text + ending) if span.end <= len(text)]
    return merged(checked_spans(find, text), closed)


def _whole(turn: PolicyTurn, split: Splitter | None) -> _Written:
    found = turn_action(turn.written.text + turn.written.ending, outputs_in(turn.shown), split)
    return _Written(found.key, turn, (0, turn.end - turn.start), found)


def _searches(by_turn: _CallsByTurn) -> Iterator[_Written]:
    for turn, call, place in _located(by_turn):
        texts, places = [str(call)], [place and place.whole]
        if len(call.found) > 1:
            texts = [str(action.key) for action in call.found]
            places = locate_queries(turn.written.text, texts, place)
        for text, characters, a in zip(texts, places, call.found, strict=True):
            found = Action("", a.keys, a.rank_scores, a.values, a.texts, a.payloads)
            owned = turn.written.tokens_of(*characters) if characters else None
            yield _Written(well_formed(text), turn, owned, found)


def _found_in_calls(find: Finder, by_turn: _CallsByTurn) -> Iterator[_Written]:
    spans = functools.cache(functools.partial(checked_spans, find))
    for turn, call, place in _located(by_turn):
        if place and turn.answered and not call.failed:
            for span in spans(turn.written.text):
                if span.overlaps(*place.whole):
                    yield _Written(span.text, turn, turn.written.tokens_of(span.start, span.end))


def _located(by_turn: _CallsByTurn) -> Iterator[tuple[PolicyTurn, ToolCall, Place | None]]:
    for turn, calls in by_turn.items():
        places = locate(turn.written.text + turn.written.ending, calls)
        for call, place in zip(calls, places, strict=True):
            if call.found:
                yield turn, call, place


def _completion(
    rows: Sequence[TokenRow],
    turns: list[PolicyTurn],
    written: list[_Written],
    by_turn: _CallsByTurn,
    origin: Literal["passages", "outputs"],
) -> Completion:
    kept = _within_limits(written)
    owners = np.full(sum([len(row.ids) for row in rows]), SHARED, np.int64)
    numbers: dict[PolicyTurn, int] = {}
    own_turns, snapshot = [], []
    for each in kept:
        own_turns.append(turn := numbers.setdefault(each.turn, len(numbers)))
        if each.found:
            each.found.key, each.found.turn = each.text, turn
            snapshot.append(each.found)
    for index in reversed(range(len(kept))):  # the first action wins a token
        if tokens := kept[index].tokens:
            start = kept[index].turn.start
            owners[start + tokens[0] : start + tokens[1]] = index
    searches = [call for calls in by_turn.values() for call in calls if call.found]
    answered = [turn for turn in turns if turn.answered]
    acted = {each.turn for each in written}
    unexplained = [t for t in answered if t.shown and not _explains(by_turn.get(t), t, acted)]
    return Completion(
        [each.text for each in kept],
        owners,
        excess_actions=len(written) - len(kept),
        turns=own_turns if answered or searches else None,
        snapshot=snapshot,
        failed_calls=sum([call.failed for call in searches]),
        truncated_calls=sum([call.truncated for call in searches]),
        unexplained_outputs=len(unexplained),
        sample=_sample(turns[0].written) if turns and not any(e.tokens for e in kept) else "",
        shown=() if snapshot else [turn.shown for turn in numbers],
        origin=origin,
    )


def _explains(calls: list[ToolCall] | None, turn: PolicyTurn, acted: Container[PolicyTurn]) -> bool:
    """Calls of other tools, and misspelt ones, explain their output. A search must be found."""
    if calls is None:
        return turn in acted
    is_found = turn in acted or all(call.failed for call in calls if call.found)
    return is_found and not shows_a_stray(calls, turn.shown)


def _sample(written: Decoded) -> str:
    return (written.text + written.ending)[:_SAMPLE_CHARACTERS]


def _within_limits(written: list[_Written]) -> list[_Written]:
    if len(written) <= MAX_MASK_ACTIONS or written[0].turn is written[-1].turn:
        return written[:MAX_MASK_ACTIONS]
    by_turn = itertools.groupby(written, key=lambda each: each.turn)
    kept = [each for _, same in by_turn for each in itertools.islice(same, MAX_TURN_ACTIONS)]
    return kept[:MAX_ACTIONS]


def _answered(asked: list[_Written], split: Splitter | None) -> list[_Written]:
    """A turn's actions, each with its own output. If they do not pair up, they become one."""
    turn = asked[0].turn
    outputs = outputs_in(turn.shown)
    if len(outputs) == len(asked):
        for each, output in zip(asked, outputs, strict=True):
            each.found = turn_action(each.text, [output], split)
        return asked
    edges = [edge for each in asked for edge in each.tokens or ()]
    text = "\n".join(each.text for each in asked)
    return [_Written(text, turn, (min(edges), max(edges)), turn_action(text, outputs, split))]


def _calls_by_turn(calls: Iterable[ToolCall], turns: list[PolicyTurn]) -> _CallsByTurn:
    """A call belongs to the last turn that began before it was made, and found what that showed."""
    starts = [turn.start for turn in turns]
    by_turn: _CallsByTurn = {}
    for call in sorted(calls, key=lambda call: call.position):
        if call.fault:
            raise InvalidInputError(call.fault)
        # A search that came before the policy's first token is no action of the policy's.
        if begun := bisect_left(starts, call.position):
            by_turn.setdefault(turns[begun - 1], []).append(call)
    return {turn: as_shown(each, turn.shown) for turn, each in by_turn.items()}
