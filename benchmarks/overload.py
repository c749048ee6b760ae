"""Offers a server ten times the load that it can take, and watches its memory and health check.

    python -m benchmarks.overload [--seconds 30] [--plug-in]

The senders are raw gRPC streams that never wait for an answer, so only the server slows them.
"""

import argparse

from harness import workload
from harness.overload import offer
from harness.servers import CasiServer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--plug-in", action="store_true", help="use an evaluator of 20 ms a batch")
    arguments = parser.parse_args()
    seconds = arguments.seconds
    flags = workload.evaluator_flags(workload.Paced) if arguments.plug_in else []
    with CasiServer(*flags) as server:
        capacity = sum(offer(server, rate=1e9, seconds=5, streams=2).served_by_stream) / 5
        load = offer(server, rate=10 * capacity, seconds=seconds, streams=64)
    served = load.served_by_stream
    print(f"offered {10 * capacity:,.0f} groups a second; served {sum(served) / seconds:,.0f}")
    print(f"a stream got {min(served):,} to {max(served):,} results; {load.errors} errors")
    print(f"peak memory {load.peak_megabytes:.0f} MB")
    print(f"slowest health check {load.slowest_health_check:.2f} s")


if __name__ == "__main__":
    main()
