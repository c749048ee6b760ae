"""200 groups through a reranker that allows 20 requests a second, and answers the rest with 429.

    python -m benchmarks.rate_limit

Each row is one way in which endpoints count requests and say how long to wait. "Used" is the
requests served, over those that the limit allowed in that time, its first burst included.
"""

import argparse
import time

import casi
from harness.endpoints import Bucket, MockEndpoint, RateLimit, reranker

RATE = 20
LATENCY = 0.05
LIMITS = {
    "window": lambda: RateLimit(reranker, RATE, "seconds", LATENCY),
    "window-ms": lambda: RateLimit(reranker, RATE, "milliseconds", LATENCY),
    "window-silent": lambda: RateLimit(reranker, RATE, None, LATENCY),
    "bucket": lambda: Bucket(reranker, RATE, "seconds", LATENCY, burst=RATE),
    "bucket-silent": lambda: Bucket(reranker, RATE, None, LATENCY, burst=RATE),
    "even-silent": lambda: Bucket(reranker, RATE, None, LATENCY, burst=1),
    "even": lambda: Bucket(reranker, RATE, "seconds", LATENCY, burst=1),
}


def group(number, candidates):
    texts = [f"passage {n} of group {number}" for n in range(candidates)]
    actions = [casi.Action("", range(n, candidates, 2), texts=texts[n::2]) for n in range(2)]
    return casi.Group([casi.Rollout(actions, 0.0)], query=f"query {number}")


def measure(name, groups, candidates, settings):
    limit = LIMITS[name]()
    with (
        MockEndpoint(limit) as mock,
        casi.Client.local(scorer=f"rerank:{mock.url}", scorer_settings=settings) as client,
    ):
        begun = time.monotonic()
        stream = (group(number, candidates) for number in range(groups))
        outcomes = list(client.stream(stream, return_exceptions=True))
        seconds = time.monotonic() - begun
    results = [each for each in outcomes if isinstance(each, casi.Result)]
    charged = sum(result.evaluator_calls for result in results)
    scored = sum(len(request["documents"]) for request in limit.served)
    print(
        f"{name:14} {len(results)} of {groups} groups in {seconds:.1f} s; "
        f"{len(limit.served)} requests served, {limit.refused} refused; "
        f"{len(limit.served) / limit.allowed(seconds):.0%} used; "
        f"{charged:,} calls charged, {scored:,} candidates scored",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limits", nargs="*", help=f"Any of {', '.join(LIMITS)}.")
    parser.add_argument("--groups", type=int, default=200)
    parser.add_argument("--candidates", type=int, default=20, help="In each group.")
    parser.add_argument("--pace", type=float, help="The setting requests_per_second.")
    arguments = parser.parse_args()
    for name in arguments.limits or ["window", "window-silent", "bucket"]:
        measure(
            name, arguments.groups, arguments.candidates, {"requests_per_second": arguments.pace}
        )


if __name__ == "__main__":
    main()
