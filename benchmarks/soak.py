"""Streams new groups from 64 clients at a steady rate, and follows memory at both ends.

python -m benchmarks.soak [--seconds 900] [--rate 64] [--plug-in]
"""

import argparse

from harness import workload
from harness.servers import CasiServer, RedisServer
from harness.soak import soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--rate", type=float, default=64, help="groups a second, over all clients")
    parser.add_argument("--plug-in", action="store_true", help="use an evaluator of 20 ms a batch")
    arguments = parser.parse_args()
    flags = workload.evaluator_flags(workload.Paced) if arguments.plug_in else []
    shape = workload.SMALL if arguments.plug_in else workload.STANDARD
    with (
        RedisServer("--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru") as redis,
        CasiServer("--redis-url", redis.url, *flags) as server,
    ):
        outcomes, samples = soak(
            server, seconds=arguments.seconds, rate=arguments.rate, shape=shape
        )
    print(f"outcomes: {dict(outcomes)}")
    for name in samples[0]:
        print(f"{name:10}", *(f"{each[name]:4.0f}" for each in samples))
    raise SystemExit(set(outcomes) != {"ok"})


if __name__ == "__main__":
    main()
