"""Work shared among a job's processes. Every rank gets the result or the error, so none hangs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from casi.errors import CasiError
from casi.groups import Action
from casi.retrieval import Retriever

T = TypeVar("T")


def on_every_rank(work: Callable[[], list[T]]) -> list[T]:
    """The ranks' lists, joined in rank order."""
    try:
        mine = work()
    except Exception as error:
        gather_object([_portable(error)])
        raise
    outcomes: list[list[T] | CasiError] = gather_object([mine])
    joined: list[T] = []
    for outcome in outcomes:
        if isinstance(outcome, CasiError):
            raise outcome
        joined.extend(outcome)
    return joined


def on_main_rank(work: Callable[[], T]) -> T:
    """Runs `work` once for the whole job."""
    return on_every_rank(lambda: [work()] if PartialState().is_main_process else [])[0]


def fetch_together(retriever: Retriever, texts: Sequence[str]) -> dict[str, Action]:
    """Deals the distinct texts out among the ranks, each of which must give the same `texts`."""
    state = PartialState()
    share = list(dict.fromkeys(texts))[state.process_index :: state.num_processes]
    return dict(on_every_rank(lambda: list(retriever.fetch(share).items())))


def _portable(error: Exception) -> CasiError:
    """Not every exception survives pickling."""
    if isinstance(error, CasiError):
        return error
    return CasiError(f"rank {PartialState().process_index} failed: {error!r}")
