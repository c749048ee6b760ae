import math

import pytest

import casi
from casi.evaluators.rerank import RerankScorer
from casi.pools import Candidate
from harness.endpoints import MockEndpoint, RateLimit, relevance, reranker


def candidates(*pairs):
    return [Candidate(query, {}, str(n), text) for n, (query, text) in enumerate(pairs)]


def group(number, size=4, **columns):
    texts = [f"passage {n}" for n in range(size)]
    action = casi.Action("q", range(size), texts=texts, **columns)
    return casi.Group([casi.Rollout([action], 0.0)], query=f"query {number}")


def test_each_query_is_one_request_and_each_text_is_sent_once():
    pairs = [("a", "x"), ("b", "x"), ("a", "y"), ("a", "x"), ("a", "z")]
    with MockEndpoint(reranker) as mock:
        scorer = RerankScorer(mock.url, model="m", request={"max_tokens_per_doc": 9})
        assert scorer.score(candidates(*pairs)) == [relevance(*pair) for pair in pairs]
    common = {"model": "m", "max_tokens_per_doc": 9}
    assert sorted((each.body for each in mock.seen), key=lambda body: body["query"]) == [
        common | {"query": "a", "documents": ["x", "y", "z"], "top_n": 3},
        common | {"query": "b", "documents": ["x"], "top_n": 1},
    ]


def ranked(scores, name):
    return [{"index": index, name: score} for index, score in reversed(list(enumerate(scores)))]


def test_logits_are_refused_until_it_is_told_what_to_do_with_them():
    with MockEndpoint(lambda _: (200, {"results": ranked([-2.0], "relevance_score")})) as mock:

        def score(**settings):
            return RerankScorer(mock.url, **settings).score(candidates(("a", "x")))[0]

        assert '"sigmoid": true' in str(score())
        assert score(sigmoid=True) == pytest.approx(1 / (1 + math.exp(2)))
        assert score(sigmoid=False) == score(provides="rank_score") == -2


def sglang(body):
    return 200, ranked(map(len, body["documents"]), "score")


def voyage(body):
    if "top_n" in body:
        return 400, {"detail": "Argument 'top_n' is not supported by our API"}
    return 200, {"object": "list", "data": ranked(map(len, body["documents"]), "relevance_score")}


def vllm(body):
    if body.get("truncate_prompt_tokens") != 512:
        message = "This model's maximum context length is 512 tokens. However, you requested 513"
        return 400, {"error": {"message": message, "type": "BadRequestError"}}
    return 200, {"results": ranked(map(len, body["documents"]), "relevance_score")}


def tei(body):
    if "texts" not in body or not body.get("truncate") or len(body["texts"]) > 32:
        return 422, {"error_type": "Validation"}
    return 200, ranked(map(len, body["texts"]), "score")


def test_each_vendor_scores_every_passage_for_one_call_each():
    vendors = {each.__name__: each for each in (sglang, voyage, vllm, tei)}
    apis = {"tei": "tei"}
    texts = ["a" * length for length in range(1, 41)]
    action = casi.Action("q", range(40), texts=texts)
    with (
        MockEndpoint(lambda body: vendors[body["vendor"]](body)) as mock,
        casi.Client.local(
            scorer=dict.fromkeys(vendors, f"rerank:{mock.url}"),
            per_evaluator={
                name: {
                    "scorer_settings": {
                        "request": {"vendor": name},
                        "api": apis.get(name, "cohere"),
                    }
                }
                for name in vendors
            },
        ) as client,
    ):
        for name in vendors:
            options = casi.Options(evaluator=name, top_k=2)
            result = client.assign(
                casi.Group([casi.Rollout([action], 0)], query="q", options=options)
            )
            assert (result.rollouts[0].value, result.evaluator_calls) == (40 + 39, 40)
    assert mock.seen[-1].path == "/rerank"


def test_a_null_removes_a_field():
    with MockEndpoint(voyage) as mock:
        assert RerankScorer(mock.url, request={"top_n": None}).score(candidates(("a", "xy"))) == [2]


def test_a_candidate_with_no_text_or_query_fails_alone():
    with MockEndpoint(reranker) as mock:
        *errors, score = RerankScorer(mock.url).score(candidates(("a", ""), ("", "x"), ("a", "x")))
    assert [type(each) for each in errors] == [casi.CasiError] * 2
    assert score == relevance("a", "x")
    assert "model" not in mock.seen[0].body


@pytest.mark.parametrize(
    "results", [[(0, 1)], [(0, 1), (0, 1)], [(1, 1), (2, 1)], [(0, 1), (1, None)]]
)
def test_a_reply_that_misses_a_score_is_a_failure(results):
    reply = {"results": [{"index": index, "relevance_score": score} for index, score in results]}
    with MockEndpoint(lambda _: (200, reply)) as mock:
        scores = RerankScorer(mock.url).score(candidates(("a", "x"), ("a", "y")))
    assert [type(each) for each in scores] == [casi.CasiError] * 2


@pytest.mark.parametrize("settings", [{}, {"provides": "rank_score"}])
def test_through_the_service(settings):
    scores, labels = [relevance("query 0", f"passage {n}") for n in range(4)], [1, 2, 3, 4]
    with (
        MockEndpoint(reranker) as mock,
        casi.Client.local(scorer=f"rerank:{mock.url}", scorer_settings=settings, top_k=1) as client,
    ):
        first, again = (client.assign(group(0, values=labels)) for _ in range(2))
    best = scores.index(max(scores))
    assert first.rollouts[0].value == (labels if settings else scores)[best]
    assert (first.evaluator_calls, again.evaluator_calls, len(mock.seen)) == (4, 0, 1)


@pytest.mark.parametrize("header", ["seconds", None])
def test_a_rate_limit_fails_no_group_and_costs_nothing(header):
    limit = RateLimit(reranker, 20, header)
    with MockEndpoint(limit) as mock, casi.Client.local(scorer=f"rerank:{mock.url}") as client:
        results = list(client.stream(map(group, range(50))))
    assert limit.refused
    scored = sum(len(request["documents"]) for request in limit.served)
    assert sum(result.evaluator_calls for result in results) == scored == 50 * 4
    assert [result.rollouts[0].value for result in results] == pytest.approx(
        [sum(relevance(f"query {n}", f"passage {i}") for i in range(4)) for n in range(50)]
    )
