"""Streams groups through two replicas on one Redis while all three are abused in turn.

    python -m benchmarks.faults [--groups 5000] [--rate N] [--plug-in]

The stream runs flat out until the faults are over and at least that many groups are done. Its
results must equal, bit for bit, those of an undisturbed server.
"""

import argparse

from harness import workload
from harness.sabotage import FAULTS, disturbed_run, undisturbed_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=5000)
    parser.add_argument("--rate", type=float, help="the most groups a second, to shorten the check")
    parser.add_argument("--plug-in", action="store_true", help="use an evaluator of 20 ms a batch")
    arguments = parser.parse_args()
    flags = workload.evaluator_flags(workload.Paced) if arguments.plug_in else []
    results, stalls = disturbed_run(arguments.groups, FAULTS, flags, arguments.rate)
    for fault, seconds in stalls.items():
        print(f"{fault:18} longest stall {seconds:5.2f} s")
    expected = undisturbed_run(len(results), flags)
    wrong = sum(ours != theirs for ours, theirs in zip(results, expected, strict=True))
    print(f"{len(results):,} groups; {wrong} lost, repeated or different")
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    main()
