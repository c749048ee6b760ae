"""Times all that casi adds to a training step, against decoding the same completions.

    python -m benchmarks.trainer_step tokens|agent|rewriter [--groups 128] [--turns 5]

A step is 128 groups x 8 rollouts x 5 actions. An agent takes five turns, each of 64 tokens of
reasoning and a JSON tool call that returns three passages of 100 words, labelled by their text.
`tokens` credits it with `shape_tokens`, and `agent` with a marked tool. A rewriter writes 512
tokens, and each action finds 100 candidates, labelled by key. With `--groups 2 --turns 300` a row
has about 128,000 tokens.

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

ROLLOUTS = 8
AROUND_OUTPUT = (
    "\n<|im_start|>user\n<tool_response>\n",
    "</tool_response><|im_end|>\n<|im_start|>assistant\n",
)
COUNTS = "actions", "actions_without_tokens", "truncated_calls"
PROSE = "The user wants light waterproof shoes for rough trails, so search by grip and price."
WORDS = [*PROSE.split(), "越野", "👟"]


def prose(rng, words, vocabulary=WORDS):
    return " ".join(map(vocabulary.__getitem__, rng.integers(len(vocabulary), size=words)))


class Rewriter:
    find = staticmethod(tagged("search"))

    def __init__(self, tokenizer, groups, actions, rng):
        self.ids, self.labels, self.index = [], [], {}
        for group in range(groups):
            keys = np.array([f"doc-{n}" for n in rng.choice(10**7, 400, replace=False)])
            scores = -np.sort(-rng.random(len(keys)))
            self.labels += [dict.fromkeys(rng.choice(keys[:60], 15).tolist(), 1.0)] * ROLLOUTS
            for rollout in range(ROLLOUTS):
                texts = [f"{prose(rng, 6)} {group}.{rollout}.{n}" for n in range(actions)]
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
    find = None

    def __init__(self, tokenizer, groups, actions, rng):
        opening, closing = (tokenizer.encode(text).ids for text in AROUND_OUTPUT)
        self.ids, self.masks, self.queries, self.labels, self.index = [], [], [], [], {}
        for group in range(groups):
            # One passage in three has a character outside ASCII, as in Wikipedia.
            texts = [
                f"{prose(rng, 99, WORDS[:-2])} {'café' if n % 3 else 'cafe'} {group}-{n % 8}"
                for n in range(8 * actions)
            ]
            lines = [f"[{n}] {text}\n" for n, text in enumerate(texts)]
            encoded = [each.ids for each in tokenizer.encode_batch(lines)]
            self.labels += [casi.HoldsAnswer([f"{group}-0", "Mountrail County"])] * ROLLOUTS
            for rollout in range(ROLLOUTS):
                ids, mask, queries = [], [], []
                for turn in range(actions):
                    query = f"{prose(rng, 6, WORDS[:-2])} {group}.{rollout}.{turn}"
                    call = json.dumps({"name": "search", "arguments": {"query": query}})
                    written = tokenizer.encode(f"{prose(rng, 64)}").ids[:64]
                    written += tokenizer.encode(f"<tool_call>\n{call}\n</tool_call>").ids
                    found = rng.choice(len(texts), 3, replace=False).tolist()
                    self.index[query] = casi.Action(keys=found, texts=[texts[n] for n in found])
                    queries.append((query, range(len(ids) + len(written))))
                    output = [*opening, *(token for n in found for token in encoded[n]), *closing]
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


def with_reader(step, shaper, reader, mask, timed):
    completions, snapshots = step.read(reader, timed)
    with timed("call"):
        rollouts = [casi.Rollout(snapshot, 0.5) for snapshot in snapshots]
        starts = range(0, len(rollouts), ROLLOUTS)
        shaped = shaper.shape([casi.Group(rollouts[n : n + ROLLOUTS]) for n in starts], completions)
    with timed("tensor"):
        batch_advantages(shaped.rollouts, shaped.owners, mask)
    return shaped


def padded(rows):
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for row, each in zip(batch, rows, strict=True):
        row[: len(each)] = each
    if importlib.util.find_spec("torch") is None:
        return batch
    import torch

    return torch.from_numpy(batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["tokens", "agent", "rewriter"])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--groups", type=int, default=128)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    name, job = arguments.tokenizer, Rewriter if arguments.job == "rewriter" else Agent
    tokenizer = (Tokenizer.from_file if Path(name).is_file() else Tokenizer.from_pretrained)(name)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    wall, cpu = defaultdict(list), defaultdict(list)

    @contextlib.contextmanager
    def timed(part):
        started, used = time.perf_counter(), time.process_time()
        yield
        wall[part].append(time.perf_counter() - started)
        cpu[part].append(time.process_time() - used)

    with casi.Client.local() as client:
        shaper = Shaper(client, job.find)
        reader = CompletionReader(tokenizer, job.find)
        for seed in range(arguments.steps):
            step = job(tokenizer, arguments.groups, arguments.turns, np.random.default_rng(seed))
            ids, mask, rows = padded(step.ids), padded(step.masks), np.arange(len(step.ids))
            with timed("total"):
                if arguments.job == "tokens":
                    given = {"tokenizer": tokenizer, "labels": step.labels}
                    shaped = shaper.shape_tokens(
                        ids, mask, rows % 2, groups=rows // ROLLOUTS, **given
                    )
                else:
                    shaped = with_reader(step, shaper, reader, mask, timed)
            counts = [shaped.metrics[f"casi/{name}"] for name in COUNTS]
            assert counts == [len(rows) * arguments.turns, 0, 0], counts
            with timed("peer"):
                list(map(tokenizer.decode, step.ids))
    seconds = {part: statistics.median(each) for part, each in wall.items()}
    print(f"Medians of {arguments.steps} steps, into a {type(mask).__name__} {tuple(mask.shape)}")
    print(f"{'part':8} {'wall s':>7} {'trainer CPU s':>14}")
    for part in wall:
        print(f"{part:8} {seconds[part]:7.3f} {statistics.median(cpu[part]):14.3f}")
    print(f"casi takes {seconds['total'] / seconds['peer']:.1f} times as long as the peer")
    used = statistics.median(cpu["total"]) / statistics.median(cpu["peer"])
    print(f"It takes {used:.1f} times the peer's processor time in the trainer's process")


if __name__ == "__main__":
    main()
