"""One group as JSON. This is a stored format: add optional fields, and change nothing else.

Only the shape is checked here. The server judges the content.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from casi.errors import InvalidInputError
from casi.files.opening import LOOKS_LIKE_A_RUN
from casi.groups import Action, Group, Rollout
from casi.options import Options


# Unknown fields are refused: under `rrf`, a misspelt `rank_score` would change credit in silence.
class _Schema(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class _StoredCandidate(_Schema):
    key: str | int
    rank_score: float | None = None
    value: float | bool | None = None  # a label that says whether a passage holds the answer
    text: str | None = None
    payload: bytes | None = None


class _StoredAction(_Schema, kw_only=True):
    key: str | int | None = None
    turn: int | None = None
    candidates: list[_StoredCandidate]


class _StoredRollout(_Schema, kw_only=True):
    advantage: float | None = None
    reward: float | None = None
    context: dict[str, str] | None = None
    actions: list[_StoredAction]


class _StoredGroup(_Schema):
    id: str | int | None = None
    query: str | None = None
    context: dict[str, str] | None = None
    options: dict[str, Any] | None = None
    rollouts: list[_StoredRollout] | None = None
    actions: list[_StoredAction] | None = None  # a snapshot


_DECODER = msgspec.json.Decoder(_StoredGroup)


def group_from_json(text: str) -> Group | None:
    """The fast path. None if `text` is not a group in strict JSON: `group_from_data` says why."""
    try:
        return _group(_DECODER.decode(text))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def group_from_data(data: object) -> Group:
    """The group in what `json.loads` returned, which unlike strict JSON may hold a NaN."""
    try:
        return _group(msgspec.convert(data, _StoredGroup))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInputError(LOOKS_LIKE_A_RUN if _is_run(data) else str(error)) from None


def group_to_json(group: Group) -> bytes:
    """One line of JSON, without its line ending, that reads back as `group`."""
    try:
        stored = _StoredGroup(
            id=str(group.id) or None,
            query=group.query or None,
            context=dict(group.context) or None,
            options=group.options.given() or None,
            rollouts=[_stored_rollout(rollout) for rollout in group.rollouts],
        )
        line = msgspec.json.encode(stored, enc_hook=_plain)
        if b":null" in line:  # how msgspec writes NaN and infinity, which would read as "left out"
            line = json.dumps(msgspec.to_builtins(stored, enc_hook=_plain)).encode()
    except (msgspec.EncodeError, TypeError, ValueError, AttributeError) as error:
        raise InvalidInputError(f"group {group.id!r:.80} cannot be written: {error}") from None
    return line


def _is_run(data: object) -> bool:
    """Whether it is scores by document by topic."""
    if not (isinstance(data, dict) and data.keys().isdisjoint(("context", "options"))):
        return False
    return all(isinstance(each, dict) for each in data.values())


def _group(stored: _StoredGroup) -> Group:
    if stored.rollouts is not None and stored.actions is None:
        rollouts = stored.rollouts
    elif stored.actions is not None and stored.rollouts is None:
        rollouts = [_StoredRollout(advantage=0.0, actions=stored.actions)]
    else:
        raise InvalidInputError("expected either `rollouts` (a group) or `actions` (a snapshot)")
    return Group(
        [_rollout(rollout, index) for index, rollout in enumerate(rollouts)],
        id=_label(stored.id),
        query=stored.query or "",
        context=stored.context or {},
        options=Options.from_mapping(stored.options or {}),
    )


def _rollout(stored: _StoredRollout, index: int) -> Rollout:
    actions: list[Action] = []
    try:
        for action in stored.actions:
            actions.append(_action(action))
    except InvalidInputError as error:
        raise InvalidInputError(f"rollout {index}, action {len(actions)}: {error}") from None
    return Rollout(actions, stored.advantage, context=stored.context or {}, reward=stored.reward)


def _action(stored: _StoredAction) -> Action:
    candidates = stored.candidates
    keys = [candidate.key for candidate in candidates]
    return Action(
        _label(stored.key),
        keys,
        _whole([candidate.rank_score for candidate in candidates], "rank_score", keys),
        _whole([candidate.value for candidate in candidates], "value", keys),
        _if_any([candidate.text for candidate in candidates]),
        _if_any([candidate.payload for candidate in candidates]),
        stored.turn,
    )


def _whole(column: list[Any], name: str, keys: list[str | int]) -> list[float] | None:
    """A column of numbers, which every candidate of an action has, or none."""
    try:
        sum(column)  # the quickest search for a None
    except TypeError:
        if _if_any(column) is None:
            return None
        key = keys[column.index(None)]
        raise InvalidInputError(
            f"candidate {key!r:.80} has no {name}, though others in the action do"
        ) from None
    return column or None


def _if_any(column: list[Any]) -> list[Any] | None:
    return None if column.count(None) == len(column) else column


def _label(label: str | int | None) -> str:
    return "" if label is None else str(label)


def _stored_rollout(rollout: Rollout) -> _StoredRollout:
    return _StoredRollout(
        advantage=rollout.advantage,
        reward=rollout.reward,
        context=dict(rollout.context) or None,
        actions=[
            _StoredAction(
                key=str(action.key) or None, turn=action.turn, candidates=_stored_candidates(action)
            )
            for action in rollout.actions
        ],
    )


def _stored_candidates(action: Action) -> list[_StoredCandidate]:
    columns = (action.keys, action.rank_scores, action.values, action.texts, action.payloads)
    count = len(action.keys)
    if any(column is not None and len(column) != count for column in columns):
        raise ValueError(f"the columns of action {action.key!r:.80} differ in length")
    lists: Iterable[Any] = ([None] * count if each is None else _plain(each) for each in columns)
    return list(map(_StoredCandidate, *lists))


def _plain(value: Any) -> Any:
    """An array or scalar, of NumPy or Torch, as Python's own."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return value
    raise TypeError(f"{type(value).__name__} has no JSON form")
