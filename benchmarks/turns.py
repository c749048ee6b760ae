"""Times a search agent's training step through the client and a private server.

    python -m benchmarks.turns [--groups 128]

Each group has 8 rollouts of 5 turns, and each search finds 10 passages. With parallel searches, a
turn has a random number of them, so that the rollouts' turns differ.
"""

import argparse
import time

import numpy as np
import psutil

import casi


def rollout(rng, labels, most_parallel):
    turns = np.arange(5).repeat(rng.integers(1, most_parallel + 1, size=5))
    found = [rng.choice(len(labels), 10, replace=False) for _ in turns]
    actions = [
        casi.Action("", keys, values=labels[keys], turn=turn)
        for turn, keys in zip(turns, found, strict=True)
    ]
    return casi.Rollout(actions, rng.normal())


def step(rng, groups, most_parallel):
    labels = (rng.random((groups, 200)) < 0.1).astype(float)
    return [casi.Group([rollout(rng, own, most_parallel) for _ in range(8)]) for own in labels]


def cpu_seconds():
    """Of this process and its server."""
    servers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(server.cpu_times()[:2]) for server in servers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groups", type=int, default=128, help="default: 128")
    count, rng = parser.parse_args().groups, np.random.default_rng(0)
    for backend in ("pr_filter", "pr_rerun"):
        with casi.Client.local(backend=backend, fusion="rrf") as client:
            list(client.stream(step(rng, 32, 2)))
            for most_parallel in (1, 3):
                groups = step(rng, count, most_parallel)
                start, start_cpu = time.perf_counter(), cpu_seconds()
                list(client.stream(groups))
                print(
                    f"{backend}, up to {most_parallel} searches a turn: "
                    f"{time.perf_counter() - start:.2f} s, {cpu_seconds() - start_cpu:.2f} s of CPU"
                )


if __name__ == "__main__":
    main()
