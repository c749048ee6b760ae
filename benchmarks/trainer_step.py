"""Times all that casi adds to a training step, for a search agent or a query rewriter.

    python -m benchmarks.trainer_step agent|rewriter [--groups 128] [--tokenizer NAME_OR_FILE]

A step is 128 groups x 8 rollouts x 5 actions. An agent takes five turns, each of 64 tokens of
reasoning and a JSON tool call that returns three passages of 100 words, labelled by their text. A
rewriter writes 512 tokens, and each action finds 100 candidates, labelled by key.

Every step is new, so nothing is cached. The server is a child process on the same machine. A search
only looks up a result made beforehand, so its own time is left out. With torch installed the result
is a tensor. The peer is the decoding of the same completions, which every trainer does once a step.
"""

import argparse
import contextlib
import importlib.util
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import casi
from casi.labels import labelled
from casi.tokens import CompletionReader, batch_advantages, tagged
from casi.trainers import Shaper

ROLLOUTS, ACTIONS = 8, 5
OPTIONS = casi.Options(backend="pr_rerun", method="loo", beta=2, kappa=3)
PROSE = "The user wants light waterproof shoes for rough trails, so search by grip and price."
WORDS = [*PROSE.split(), "越野", "👟"]


def prose(rng, words, vocabulary=WORDS):
    return " ".join(map(vocabulary.__getitem__, rng.integers(len(vocabulary), size=words)))


class Rewriter:
    find, target_seconds = staticmethod(tagged("search")), 1.5

    def __init__(self, tokenizer, groups, rng):
        self.ids, self.labels, self.index = [], [], {}
        for group in range(groups):
            keys = np.array([f"doc-{n}" for n in rng.choice(10**7, 400, replace=False)])
            scores = -np.sort(-rng.random(len(keys)))
            self.labels += [dict.fromkeys(rng.choice(keys[:60], 15).tolist(), 1.0)] * ROLLOUTS
            for rollout in range(ROLLOUTS):
                texts = [f"{prose(rng, 6)} {group}.{rollout}.{n}" for n in range(ACTIONS)]
                for text in texts:
                    found = np.sort(rng.choice(len(keys), 100, replace=False))
                    self.index[text] = casi.Action("", keys[found].tolist(), scores[found])
                searches = "".join(f"\n<search>{text}</search>" for text in texts)
                self.ids.append(tokenizer.encode(prose(rng, 512) + searches).ids[-512:])
        self.masks = [[1] * len(ids) for ids in self.ids]

    def read(self, reader, timed):
        with timed("read"):
            completions = [reader.read(ids) for ids in self.ids]
        with timed("capture"):
            texts = [each.actions for each in completions]
            return completions, casi.Retriever(self.index.get).capture(texts, self.labels)


class Agent:
    find, target_seconds = None, 1.0

    def __init__(self, tokenizer, groups, rng):
        self.ids, self.masks, self.queries, self.labels, self.index = [], [], [], [], {}
        for group in range(groups):
            # One passage in three has a character outside ASCII, as in Wikipedia.
            texts = [
                f"{prose(rng, 99, WORDS[:-2])} {'café' if n % 3 else 'cafe'} {group}-{n % 8}"
                for n in range(40)
            ]
            encoded = [each.ids for each in tokenizer.encode_batch(texts)]
            self.labels += [casi.HoldsAnswer([f"{group}-0", "Mountrail County"])] * ROLLOUTS
            for rollout in range(ROLLOUTS):
                ids, mask, queries = [], [], []
                for turn in range(ACTIONS):
                    query = f"{prose(rng, 6, WORDS[:-2])} {group}.{rollout}.{turn}"
                    call = json.dumps({"name": "search", "arguments": {"query": query}})
                    written = tokenizer.encode(f"{prose(rng, 64)}").ids[:64]
                    written += tokenizer.encode(f"<tool_call>\n{call}\n</tool_call>").ids
                    found = rng.choice(len(texts), 3, replace=False).tolist()
                    self.index[query] = casi.Action(keys=found, texts=[texts[n] for n in found])
                    queries.append((query, range(len(ids) + len(written))))
                    output = [token for n in found for token in encoded[n]]
                    ids += written + output
                    mask += [1] * len(written) + [0] * len(output)
                self.ids.append(ids)
                self.masks.append(mask)
                self.queries.append(queries)

    def read(self, reader, timed):
        @casi.search_tool
        def search(query):
            return self.index[query]

        with timed("tools"):
            rollouts = [casi.ToolCalls() for _ in self.ids]
            for calls, queries in zip(rollouts, self.queries, strict=True):
                for query, so_far in queries:
                    with calls.after(so_far):
                        search(query=query)
        with timed("read"):
            rows = zip(self.ids, self.masks, rollouts, strict=True)
            completions = [reader.read(ids, mask, calls=calls) for ids, mask, calls in rows]
        with timed("labels"):
            return completions, list(map(labelled, (c.snapshot for c in completions), self.labels))


def run_step(step, shaper, reader, mask, timed):
    completions, snapshots = step.read(reader, timed)
    with timed("call"):
        rollouts = [casi.Rollout(snapshot, 0.5) for snapshot in snapshots]
        starts = range(0, len(rollouts), ROLLOUTS)
        shaped = shaper.shape([casi.Group(rollouts[n : n + ROLLOUTS]) for n in starts], completions)
    with timed("tensor"):
        batch_advantages(shaped.rollouts, shaped.owners, mask)
    assert shaped.metrics["casi/actions"] == len(rollouts) * ACTIONS
    assert shaped.metrics["casi/actions_without_tokens"] == 0


def padded(masks):
    mask = np.zeros((len(masks), max(map(len, masks))), np.int64)
    for row, each in zip(mask, masks, strict=True):
        row[: len(each)] = each
    if importlib.util.find_spec("torch") is None:
        return mask
    import torch

    return torch.from_numpy(mask)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["agent", "rewriter"])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--groups", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    name, job = arguments.tokenizer, Agent if arguments.job == "agent" else Rewriter
    tokenizer = (Tokenizer.from_file if Path(name).is_file() else Tokenizer.from_pretrained)(name)
    wall, cpu = defaultdict(list), defaultdict(list)

    @contextlib.contextmanager
    def timed(part):
        started, used = time.perf_counter(), time.process_time()
        yield
        wall[part].append(time.perf_counter() - started)
        cpu[part].append(time.process_time() - used)

    with casi.Client.local() as client:
        shaper = Shaper(client, job.find, options=OPTIONS)
        reader = CompletionReader(tokenizer, job.find)
        for seed in range(arguments.steps):
            step = job(tokenizer, arguments.groups, np.random.default_rng(seed))
            mask = padded(step.masks)
            with timed("total"):
                run_step(step, shaper, reader, mask, timed)
            with timed("peer"):
                list(map(tokenizer.decode, step.ids))
    seconds = {part: statistics.median(each) for part, each in wall.items()}
    print(f"Medians of {arguments.steps} steps, into a {type(mask).__name__} {tuple(mask.shape)}")
    print(f"{'part':8} {'wall s':>7} {'trainer CPU s':>14}")
    for part in wall:
        print(f"{part:8} {seconds[part]:7.3f} {statistics.median(cpu[part]):14.3f}")
    print(f"casi takes {seconds['total'] / seconds['peer']:.1f} times as long as the peer")
    target = job.target_seconds * arguments.groups / 128
    print(f"Target of {target:g} s: {'met' if seconds['total'] < target else 'missed'}")


if __name__ == "__main__":
    main()
