"""Retrieves once for each distinct action and freezes what was found.

The reward and the credit then come from one snapshot, even if the index changes between them.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import inspect
import itertools
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import KW_ONLY, dataclass
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from casi.errors import CasiError, InvalidInputError
from casi.groups import Action, Group
from casi.keys import key_string
from casi.labels import Labels, float_type, is_missing, labelled

COLUMNS = ("keys", "rank_scores", "values", "texts", "payloads")

_FAISS_PADDING = -1
_NOT_COLUMNS = (str, bytes, Mapping, set, frozenset)
_LOOP_LOCK = threading.Lock()


@dataclass(frozen=True)
class Retriever:
    """Wraps `retrieve`, a plain or async function from an action's text to a `casi.Action`.

    With `distances`, lower scores are better, and are negated. Up to `concurrency` calls run at
    once, on threads; use 1 for a function that is not thread-safe.
    """

    retrieve: Callable[[str], Action | Awaitable[Action]]
    _: KW_ONLY
    distances: bool = False
    concurrency: int = 16

    def __post_init__(self) -> None:
        if self.concurrency < 1:
            raise InvalidInputError(f"concurrency must be at least 1, not {self.concurrency}")

    def capture(
        self, rollouts: Sequence[Sequence[str]], labels: Sequence[Labels] | None = None
    ) -> list[list[Action]]:
        """A snapshot for each rollout, given its actions' texts and perhaps its labels."""
        if any(isinstance(texts, str) for texts in rollouts):
            raise InvalidInputError("capture takes a list of texts for each rollout, not one text")
        return snapshots(rollouts, self.fetch(itertools.chain.from_iterable(rollouts)), labels)

    def fetch(self, texts: Iterable[str]) -> dict[str, Action]:
        """The frozen candidates of each distinct text. A failure stops the calls not yet begun."""
        pool = ThreadPoolExecutor(self.concurrency, thread_name_prefix="casi-retriever")
        try:
            calls = {pool.submit(self._fetch_one, text): text for text in dict.fromkeys(texts)}
            return {calls[call]: call.result() for call in as_completed(calls)}
        finally:
            pool.shutdown(cancel_futures=True)

    def _fetch_one(self, text: str) -> Action:
        try:
            found = self.retrieve(text)
            if inspect.iscoroutine(found):
                found = asyncio.run_coroutine_threadsafe(found, background_loop()).result()
        except Exception as error:
            raise CasiError(f"the retriever failed on {text!r:.80}: {error!r:.200}") from error
        try:
            action = frozen(found)
            action.key, action.rank_scores = text, _best_highest(action.rank_scores, self.distances)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"the retriever's result for {text!r:.80}: {error}") from None
        return action


def snapshots(
    rollouts: Sequence[Sequence[str]],
    found: Mapping[str, Action],
    labels: Sequence[Labels] | None = None,
) -> list[list[Action]]:
    """Each rollout's actions, from what `Retriever.fetch` found. Repeats share only columns."""
    if labels is None:
        return [[dataclasses.replace(found[text]) for text in texts] for texts in rollouts]
    if len(labels) != len(rollouts):
        raise InvalidInputError(f"{len(labels)} sets of labels, for {len(rollouts)} rollouts")
    return [
        labelled([found[text] for text in texts], each)
        for texts, each in zip(rollouts, labels, strict=True)
    ]


def frozen(found: object) -> Action:
    """A read-only copy of a search's result, with plain keys and without FAISS's padding."""
    if not isinstance(found, Action):
        raise TypeError(
            f"expected casi.Action(keys=..., rank_scores=...), not {type(found).__name__}"
        )
    keys = _listed(found.keys, "keys")
    kinds = set(map(type, keys))
    if not (kinds == {int} or (kinds == {str} and "".join(keys).isascii())):
        keys = tuple(map(_plain_key, found.keys))
    columns: list[Any] = [keys, found.rank_scores, found.values, found.texts, found.payloads]
    for index in range(1, len(COLUMNS)):
        if columns[index] is not None:
            entries = columns[index] = _listed(columns[index], COLUMNS[index])
            if len(entries) != len(keys):
                raise ValueError(f"{len(entries)} {COLUMNS[index]} for {len(keys)} keys")
    if _FAISS_PADDING in keys:
        real = [key != _FAISS_PADDING for key in keys]
        columns = [each and tuple(itertools.compress(each, real)) for each in columns]
    keys, scores, values, texts, payloads = columns
    return Action(
        found.key,
        keys,
        None if scores is None else _read_only(np.array(scores, float)),
        None if values is None else _read_only(np.array(values, float_type(found.values))),
        texts and tuple(map(_plain_text, texts)),
        payloads,
        found.turn,
    )


def texts_of(action: Action) -> Any:
    """Each candidate's text, or None."""
    return [None] * len(action.keys) if action.texts is None else action.texts


def sendable(group: Group) -> Group:
    """The group with all of its texts well formed, wherever its actions came from."""
    texts = [group.id, group.query, *group.context.values()]
    for rollout in group.rollouts:
        texts += rollout.context.values()
        for action in rollout.actions:
            texts += [action.key] if action.texts is None else [action.key, *action.texts]
    if all(well_formed(text) is text for text in texts if isinstance(text, str)):
        return group
    rollouts = [
        dataclasses.replace(
            rollout,
            actions=list(map(_sendable, rollout.actions)),
            context={name: _mended(text) for name, text in rollout.context.items()},
        )
        for rollout in group.rollouts
    ]
    context = {name: _mended(text) for name, text in group.context.items()}
    name, query = _mended(group.id), _mended(group.query)
    return Group(rollouts, id=name, query=query, context=context, options=group.options)


def well_formed(text: str) -> str:
    """With "?" for half of a surrogate pair, which JSON can spell but UTF-8 cannot carry."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="replace").decode()
    return text


def background_loop() -> asyncio.AbstractEventLoop:
    """One loop for a process's life, because an async client is tied to the loop it first used."""
    with _LOOP_LOCK:  # the cache alone would let two threads each make a loop
        return _event_loop(os.getpid())


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="casi-loop", daemon=True).start()
    return loop


def _sendable(action: Action) -> Action:
    texts = None if action.texts is None else list(map(_mended, action.texts))
    return dataclasses.replace(action, key=_mended(action.key), texts=texts)


def _mended(cell: Any) -> Any:
    return well_formed(cell) if isinstance(cell, str) else cell


def _listed(column: Any, name: str) -> tuple[Any, ...]:
    """FAISS and vector stores give a list of results for each query of a batch."""
    if type(column) is not list:
        column = column.tolist() if hasattr(column, "tolist") else column
        if isinstance(column, _NOT_COLUMNS) or not isinstance(column, Iterable):
            raise ValueError(f"{name} must be a list or an array of one dimension")
    entries = tuple(column)
    if entries and (isinstance(entries[0], (list, tuple)) or getattr(entries[0], "ndim", 0) > 0):
        raise ValueError(f"{name} must have one dimension, not shape {np.shape(entries)}")
    return entries


def _plain_key(key: Any) -> str | int:
    """Numbers stay numbers, since a reward function may compare them with its own."""
    text = key_string(key)
    return well_formed(text) if isinstance(key, str | bytes | UUID) else int(text)


def _plain_text(text: Any) -> str | None:
    if isinstance(text, str):
        return well_formed(text)
    if isinstance(text, bytes):
        return text.decode(errors="replace")
    if is_missing(text):
        return None
    raise TypeError(f"a text is a string, not a {type(text).__name__}")


def _best_highest(given: Any, distances: bool) -> NDArray[np.float64] | None:
    if given is None:
        return None
    scores = _read_only(0.0 - given) if distances else given
    if len(scores) and scores[0] < scores[-1] and (scores[:-1] <= scores[1:]).all():
        raise ValueError(
            "its distances descend; if they are scores, leave out distances=True"
            if distances
            else "its scores ascend; list the best first, or if lower is better, pass "
            "distances=True"
        )
    return scores


def _read_only(array: NDArray[np.float64]) -> NDArray[np.float64]:
    array.flags.writeable = False
    return array
