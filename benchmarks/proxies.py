"""Streams groups through nginx and HAProxy while replicas are killed and added.

    python -m benchmarks.proxies [--groups 5000] [--age 3] [--plug-in]

The proxies run the configurations in deploy/proxies, with TLS and a token. The results must equal,
bit for bit, those of an undisturbed server.
"""

import argparse

from harness import workload
from harness.proxies import PROXIES, disturbed_run
from harness.sabotage import undisturbed_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=5000, help="the fewest to send")
    parser.add_argument("--age", type=int, default=3, help="the replicas' --max-connection-age")
    parser.add_argument("--plug-in", action="store_true", help="use an evaluator of 20 ms a batch")
    arguments = parser.parse_args()
    flags = workload.evaluator_flags(workload.Paced) if arguments.plug_in else []
    runs = {
        name: disturbed_run(proxy, arguments.groups, arguments.age, flags)
        for name, proxy in PROXIES.items()
    }
    expected = undisturbed_run(max(len(run.results) for run in runs.values()), flags)
    failed = False
    for name, run in runs.items():
        wrong = sum(ours != theirs for ours, theirs in zip(run.results, expected, strict=False))
        failed |= wrong > 0
        print(
            f"{name:8}{len(run.results):,} groups, {wrong} lost, repeated or different; longest "
            f"stall {run.longest_stall:.1f} s; the third replica served its first group after "
            f"{run.seconds_to_first_group:.1f} s, and then {run.share:.0%} of all"
        )
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
