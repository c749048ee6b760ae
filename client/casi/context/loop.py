"""The closed loop: schedule, write, probe, and feed the use back."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from casi.context import usage
from casi.context.decoding import write_answer
from casi.context.embeddings import Embedder
from casi.context.facets import Facets
from casi.context.model import LanguageModel
from casi.context.prefixes import PrefixCache
from casi.context.probe import LogProbEvaluator
from casi.context.questions import Question
from casi.context.rounds import Plan, Round
from casi.context.schedulers import SCHEDULERS, TopK
from casi.context.settings import Decoding


class Portfolio:
    """Writes several answers to a question, each from the passages that a scheduler picks.

    The generator and the probe share `model`. As in the paper, only Ascp's answers are steered.
    """

    def __init__(
        self,
        model: LanguageModel,
        embedder: Embedder,
        decoding: Decoding | None = None,
        *,
        seed: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._model = model
        self._probe = LogProbEvaluator(model)
        self._decoding = decoding or Decoding()
        self._seed = seed
        self._clock = clock

        @lru_cache(maxsize=1)  # a comparison runs one question's plans in a row
        def facets(*texts: str) -> Facets:
            vectors = np.asarray(embedder(list(texts)))
            return Facets.from_embeddings(vectors[0], vectors[1:])

        self._facets = facets

    def run(self, question: Question, plan: Plan | None = None) -> list[Round]:
        """All the rounds of the plan, by default five of Ascp with five passages."""
        return list(self.stream(question, plan or Plan()))

    def stream(self, question: Question, plan: Plan, done: Sequence[Round] = ()) -> Iterator[Round]:
        """The rounds that follow those already `done`, each as soon as it is written."""
        texts = [doc.titled() for doc in question.docs]
        ids = question.passage_ids()
        build = SCHEDULERS[plan.scheduler]
        scheduler = (
            build(len(texts), lambda: self._facets(question.question, *texts)) if texts else TopK()
        )
        steers = plan.scheduler == "ascp" and bool(self._decoding.alpha or self._decoding.eta)
        total_shares = np.zeros(len(texts))
        cache = PrefixCache(self._model.network)

        def observe(offered: list[int], shares: NDArray[np.float64]) -> None:
            scheduler.observe(offered, shares)
            total_shares[offered] += shares

        for past in done:
            observe([ids.index(id) for id in past.offered], np.array(past.shares))
        for number in range(len(done), plan.rounds):
            started = self._clock()
            offered = sorted(scheduler.choose(min(plan.k, len(texts))))
            heavy = [offered[i] for i in usage.heavily_used(total_shares[offered])]
            if not steers or len(heavy) == len(offered):
                heavy = []
            passages = {_label(i): texts[i] for i in offered}
            answer = write_answer(
                self._model,
                question.question,
                passages,
                self._decoding,
                seed=self._round_seed(question, number),
                away_from=[_label(i) for i in heavy],
                cache=cache,
            )
            raw = self._probe.leave_one_out(question.question, passages, answer, cache)
            shares = usage.shares(raw)
            observe(offered, shares)
            yield Round(
                answer=answer,
                offered=[ids[i] for i in offered],
                shares=shares.tolist(),
                used=[ids[offered[i]] for i in np.flatnonzero(usage.used(shares))],
                steered_from=[ids[i] for i in heavy],
                seconds=self._clock() - started,
            )

    def _round_seed(self, question: Question, number: int) -> int:
        """The same for every plan, which pairs them, and whatever was run before."""
        return zlib.crc32(f"{self._seed} {number} {question.question}".encode())


def _label(index: int) -> str:
    return str(index + 1)
