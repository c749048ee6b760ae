"""Times all that casi adds to a training step: spans, capture, the call and the tensor.

    python benchmarks/trainer_step.py [--tokenizer NAME_OR_FILE] [--backend pr_rerun]

A step is 128 groups x 8 rollouts x 5 actions x 100 candidates, with 512-token completions. Every
step has new snapshots, so nothing is cached. The server is a child process on the same machine.
The retriever only looks up a result made beforehand, so its own time is left out. With torch
installed the result is a tensor, and otherwise a NumPy array.
"""

import argparse
import contextlib
import importlib.util
import statistics
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import casi
from casi.tokens import CompletionReader, batch_advantages, tagged
from casi.trainers import Shaper

GROUPS, ROLLOUTS, ACTIONS, CANDIDATES, TOKENS = 128, 8, 5, 100, 512
ROWS = GROUPS * ROLLOUTS
DOCUMENTS = 400  # that one group's actions draw from, so that they overlap
TARGET_SECONDS = 1.5
PROSE = (
    "The user wants light waterproof shoes for rough trails, so search by grip and price. 越野 👟"
)


def make_step(tokenizer, rng):
    """Each row's token ids and labels, and the retriever's result for each action."""
    words, rows, labels, index = PROSE.split(), [], [], {}
    for group in range(GROUPS):
        keys = np.array([f"doc-{n}" for n in rng.choice(10**7, DOCUMENTS, replace=False)])
        scores = -np.sort(-rng.random(DOCUMENTS))
        relevant = dict.fromkeys(rng.choice(keys[:60], 15).tolist(), 1.0)
        for rollout in range(ROLLOUTS):
            texts = [
                f"{' '.join(rng.choice(words, 6))} {group}.{rollout}.{i}" for i in range(ACTIONS)
            ]
            for text in texts:
                found = np.sort(rng.choice(DOCUMENTS, CANDIDATES, replace=False))
                index[text] = casi.Action(keys=keys[found].tolist(), rank_scores=scores[found])
            searches = "".join(f"\n<search>{text}</search>" for text in texts)
            rows.append(
                tokenizer.encode(" ".join(rng.choice(words, TOKENS)) + searches).ids[-TOKENS:]
            )
            labels.append(relevant)
    return rows, labels, index


def run_step(shaper, reader, rows, labels, index, mask, timed):
    with timed("spans"):
        completions = [reader.read(ids) for ids in rows]
    with timed("capture"):
        snapshots = casi.Retriever(index.get).capture(
            [each.actions for each in completions], labels
        )
    with timed("call"):
        rollouts = [casi.Rollout(snapshot, 0.5) for snapshot in snapshots]
        groups = [casi.Group(rollouts[i : i + ROLLOUTS]) for i in range(0, ROWS, ROLLOUTS)]
        shaped = shaper.shape(groups, completions)
    with timed("tensor"):
        advantages = batch_advantages(shaped.rollouts, shaped.owners, mask)
    assert tuple(advantages.shape) == (ROWS, TOKENS)
    assert shaped.metrics["casi/actions"] == ROWS * ACTIONS
    assert shaped.metrics["casi/actions_without_tokens"] == 0


def full_mask():
    if importlib.util.find_spec("torch") is None:
        return np.ones((ROWS, TOKENS), np.int64)
    import torch

    return torch.ones(ROWS, TOKENS, dtype=torch.int64)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--backend", default="pr_filter")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    name = arguments.tokenizer
    tokenizer = (
        Tokenizer.from_file(name) if Path(name).is_file() else Tokenizer.from_pretrained(name)
    )
    reader, mask = CompletionReader(tokenizer, tagged("search")), full_mask()
    wall, cpu = defaultdict(list), defaultdict(list)

    @contextlib.contextmanager
    def timed(part):
        started, used = time.perf_counter(), time.process_time()
        yield
        wall[part].append(time.perf_counter() - started)
        cpu[part].append(time.process_time() - used)

    with casi.Client.local(backend=arguments.backend) as client:
        shaper = Shaper(client, tagged("search"))
        for seed in range(arguments.steps):
            step = make_step(tokenizer, np.random.default_rng(seed))
            with timed("total"):
                run_step(shaper, reader, *step, mask, timed)
    print(f"Medians of {arguments.steps} steps, into a {type(mask).__name__}")
    print(f"{'part':8} {'wall s':>7} {'trainer CPU s':>14}")
    for part in wall:
        print(f"{part:8} {statistics.median(wall[part]):7.3f} {statistics.median(cpu[part]):14.3f}")
    met = statistics.median(wall["total"]) < TARGET_SECONDS
    print(f"Target of {TARGET_SECONDS} s: {'met' if met else 'missed'}")


if __name__ == "__main__":
    main()
