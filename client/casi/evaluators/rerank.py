"""A reranking endpoint as a scorer: `--scorer rerank:URL`."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from casi.errors import CasiError
from casi.evaluators.cross_encoder import missing_input
from casi.evaluators.endpoint import CONNECTION_SETTINGS, UNVERSIONED_TTL, Endpoint
from casi.pools import Candidate

_LOGITS = (
    "the endpoint gave a score of {:.3g}, which would make finding nothing the better action. If "
    'its scores are logits, give the setting "sigmoid": true. To use them as they are, give false'
)


class _Ranked(msgspec.Struct):
    index: int
    relevance_score: float | None = None
    score: float | None = None
    """The name that SGLang and TEI give it."""


class _Ranking(msgspec.Struct):
    results: list[_Ranked] = []
    data: list[_Ranked] = []
    """The name that Voyage gives them."""


class RerankScorer:
    """Sends a `/rerank` request for each query of a batch: Cohere's, or TEI's if `api` is "tei".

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
        api: str = "cohere",
        provides: str | Sequence[str] = ("rank_score", "value"),
        sigmoid: bool | None = None,
        max_documents: int | None = None,
        tolerance: float = 1e-3,  # servers batch requests together, often in half precision
        request: Mapping[str, Any] | None = None,
        **connection: Any,
    ) -> None:
        if api not in ("cohere", "tei"):
            raise CasiError(f'`api` must be "cohere" or "tei", not {api!r}')
        self._is_tei = api == "tei"
        self.version = version or model or "default"
        self.cache_ttl = None if version else UNVERSIONED_TTL
        self.provides = provides
        self.max_batch_size = max_documents or (32 if self._is_tei else 1000)
        self.tolerance = tolerance
        self._model = model
        self._sigmoid = sigmoid
        route = "/rerank" if self._is_tei else "/v1/rerank"
        self._endpoint = Endpoint(url, route, request, **connection)

    def score(self, candidates: list[Candidate]) -> list[float | Exception]:
        documents: dict[str, dict[str | None, None]] = collections.defaultdict(dict)
        for each in candidates:
            if not missing_input(each):
                documents[each.query][each.text] = None
        bodies = [self._request(query, list(texts)) for query, texts in documents.items()]
        replies = self._endpoint.post_all(bodies, _Ranking | list[_Ranked])
        scores = {
            query: dict(zip(texts, self._in_order(reply, len(texts)), strict=True))
            for (query, texts), reply in zip(documents.items(), replies, strict=True)
        }
        return [missing_input(each) or scores[each.query][each.text] for each in candidates]

    def _request(self, query: str, texts: list[str | None]) -> dict[str, Any]:
        if self._is_tei:
            return {"query": query, "texts": texts, "truncate": True}
        return {"model": self._model, "query": query, "documents": texts, "top_n": len(texts)}

    def _in_order(
        self, reply: _Ranking | list[_Ranked] | Exception, count: int
    ) -> Sequence[float | Exception]:
        """Results come best first, each with the index of its document."""
        if isinstance(reply, Exception):
            return [reply] * count
        results = reply if isinstance(reply, list) else reply.results or reply.data
        given = {
            r.index: r.score if r.relevance_score is None else r.relevance_score for r in results
        }
        scores = [score for index in range(count) if (score := given.get(index)) is not None]
        if not len(scores) == len(results) == count:
            return [CasiError(f"the endpoint did not score each of {count} documents once")] * count
        if self._sigmoid is None and "value" in self.provides and min(scores) < 0:
            return [CasiError(_LOGITS.format(min(scores)))] * count
        return [(1 + math.tanh(each / 2)) / 2 for each in scores] if self._sigmoid else scores
