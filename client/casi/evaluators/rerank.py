"""A reranking endpoint as a scorer: `--scorer rerank:URL`."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from casi.errors import CasiError
from casi.evaluators.cross_encoder import missing_input
from casi.evaluators.endpoint import CONNECTION_SETTINGS, Endpoint, with_extras
from casi.pools import Candidate


class _Result(msgspec.Struct):
    index: int
    relevance_score: float


class _Reply(msgspec.Struct):
    results: list[_Result]


class RerankScorer:
    """Sends the `/rerank` request of Cohere, Jina and vLLM, once for each query of a batch.

    The relevance score is a candidate's `rank_score` and its `value`. To keep the groups' own
    values, such as relevance labels, set `provides` to "rank_score". Where the scores are logits,
    as llama.cpp's are, `sigmoid` turns them into probabilities.
    """

    name = "rerank"
    uses_context = False
    operating_settings = CONNECTION_SETTINGS

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        version: str | None = None,
        provides: str | Sequence[str] = ("rank_score", "value"),
        sigmoid: bool = False,
        max_documents: int = 1000,
        tolerance: float = 1e-3,  # servers batch requests together, often in half precision
        request: Mapping[str, Any] | None = None,
        **connection: Any,
    ) -> None:
        self.version = version or model or "default"
        self.provides = provides
        self.max_batch_size = max_documents
        self.tolerance = tolerance
        self._sigmoid = sigmoid
        self._body = with_extras({"model": model}, request)
        self._endpoint = Endpoint(url, "/v1/rerank", **connection)

    def score(self, candidates: list[Candidate]) -> list[float | Exception]:
        documents: dict[str, dict[str | None, None]] = collections.defaultdict(dict)
        for each in candidates:
            if not missing_input(each):
                documents[each.query][each.text] = None
        bodies = [
            self._body | {"query": query, "documents": list(texts), "top_n": len(texts)}
            for query, texts in documents.items()
        ]
        replies = self._endpoint.post_all(bodies, _Reply)
        scores = {
            query: dict(zip(texts, self._in_order(reply, len(texts)), strict=True))
            for (query, texts), reply in zip(documents.items(), replies, strict=True)
        }
        return [missing_input(each) or scores[each.query][each.text] for each in candidates]

    def _in_order(self, reply: _Reply | Exception, count: int) -> Sequence[float | Exception]:
        """Results come best first, each with the index of its document."""
        if isinstance(reply, Exception):
            return [reply] * count
        results = sorted(reply.results, key=lambda result: result.index)
        if [result.index for result in results] != list(range(count)):
            return [CasiError(f"the endpoint did not score each of {count} documents once")] * count
        scores = [result.relevance_score for result in results]
        return [(1 + math.tanh(each / 2)) / 2 for each in scores] if self._sigmoid else scores
