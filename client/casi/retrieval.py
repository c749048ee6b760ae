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

import numpy as np
from numpy.typing import NDArray

from casi.errors import CasiError, InvalidInputError
from casi.groups import Action
from casi.labels import Labels, float_type, is_missing, labelled, plain_key

_FAISS_PADDING = -1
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
                with _LOOP_LOCK:  # the cache alone would let two threads each make a loop
                    loop = _event_loop(os.getpid())
                found = asyncio.run_coroutine_threadsafe(found, loop).result()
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
    keys = _column(found.keys, "keys", object)
    if not set(map(type, keys)) <= {str, int}:
        keys = np.array([plain_key(key) for key in keys], object)
    real = keys != _FAISS_PADDING

    def column(name: str, dtype: type) -> Any:
        given = getattr(found, name)
        if given is None:
            return None
        array = _column(given, name, dtype)
        if len(array) != len(keys):
            raise ValueError(f"{len(array)} {name} for {len(keys)} keys")
        return tuple(array[real]) if dtype is object else _read_only(array[real])

    return dataclasses.replace(
        found,
        keys=tuple(keys[real]),
        rank_scores=column("rank_scores", float),
        values=None if found.values is None else column("values", float_type(found.values)),
        texts=_plain_texts(column("texts", object)),
        payloads=column("payloads", object),
    )


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop for a process's life, because an async client is tied to the loop it first used."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="casi-retriever-loop", daemon=True).start()
    return loop


def _column(given: Any, name: str, dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.array(given.tolist() if hasattr(given, "tolist") else given, dtype)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {array.shape}")
    return array


def _plain_texts(texts: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    if texts is None or set(map(type, texts)) <= {str}:
        return texts
    for text in texts:
        if not (isinstance(text, str | bytes) or is_missing(text)):
            raise TypeError(f"a text is a string, not a {type(text).__name__}")
    decoded = (text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts)
    return tuple(None if is_missing(text) else text for text in decoded)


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
