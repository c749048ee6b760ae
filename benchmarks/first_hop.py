"""Does the necessary first search of a two-hop question get credit?

    python -m benchmarks.first_hop musique.jsonl [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The tool is BM25 over the passages of all the file's questions, and returns two. The rollouts are
scripted. A good search is the title of a hop's supporting passage with that hop's answer, and a
junk one is the title of one of the question's distractors. Each group has the rollouts of `GROUP`.
The figure is the shift of the first search in the rollout that makes both hops, with the default
beta and kappa, so it lies between -0.2 and 0.2. The control leaves out the turns.

Without --model, the logprob evaluator is left out. Needs bm25s.
"""

import argparse
import dataclasses
import json
import random
import re
import zlib
from pathlib import Path

import bm25s
import numpy as np
from tokenizers import Tokenizer

import casi
from casi.answers import holds_answer
from casi.labels import labelled
from casi.tokens import CompletionReader
from casi.trainers import Shaper

GROUP = [("first", "second"), ("first", "first"), ("junk", "more junk"), ("more junk",)]
LABELS = {
    "gold passages": lambda record: {key(passage(d)) for d in record["docs"] if d["is_supporting"]},
    "holds the final answer": lambda record: casi.HoldsAnswer(record["answers"][-1]),
    "holds either hop's answer": lambda record: casi.HoldsAnswer(
        [alias for hop in record["answers"] for alias in hop]
    ),
}


def words(text):
    return re.findall(r"\w+", text.casefold())


def passage(doc):
    return f"{doc['title']}: {doc['text']}"


def key(text):
    """Questions that share a passage give it different ids."""
    return zlib.crc32(text.encode())


def make_tool(records):
    texts = list(dict.fromkeys(passage(doc) for record in records for doc in record["docs"]))
    index = bm25s.BM25()
    index.index(list(map(words, texts)), show_progress=False)

    @casi.search_tool
    def search(query):
        found = [texts[n] for n in np.argsort(-index.get_scores(words(query)), kind="stable")[:2]]
        return casi.Action(keys=list(map(key, found)), texts=found)

    return search


def queries(record):
    """The second hop's passage has the final answer, or else is the less like the question."""
    asked = set(words(record["question"]))
    first, second = sorted(
        (doc for doc in record["docs"] if doc["is_supporting"]),
        key=lambda doc: (
            holds_answer(passage(doc), record["answers"][-1]),
            -len(asked & set(words(passage(doc)))),
        ),
    )
    titles = {doc["title"] for doc in record["docs"]} - {first["title"], second["title"]}
    junk = random.Random(record["id"]).sample(sorted(titles), 2)
    return {
        "first": f"{first['title']} {record['answers'][0][0]}",
        "second": f"{second['title']} {record['answers'][-1][0]}",
        "junk": junk[0],
        "more junk": junk[1],
    }


def roll_out(tokenizer, search, searches):
    ids, mask, calls = [], [], casi.ToolCalls()
    for query in searches:
        written = tokenizer.encode(f"<search>{query}</search>").ids
        with calls.after(ids + written):
            output = tokenizer.encode(search(query)).ids
        ids += written + output
        mask += [1] * len(written) + [0] * len(output)
    return CompletionReader(tokenizer).read(ids, mask, calls=calls)


def first_shift(shaper, record, completions, labels, by_turn):
    snapshots = [each.snapshot for each in completions]
    if labels:
        snapshots = [labelled(each, labels(record)) for each in snapshots]
    if not by_turn:
        completions = [dataclasses.replace(each, turns=None) for each in completions]
        snapshots = [[dataclasses.replace(a, turn=None) for a in each] for each in snapshots]
    group = casi.Group(
        [casi.Rollout(each, 0.0) for each in snapshots],
        query=record["question"],
        context={"answer": record["answers"][-1][0]},
    )
    return shaper.shape([group], completions, training=False).actions[0][0].advantage


def report(name, client, groups, labels=None):
    shaper = Shaper(client, options=casi.Options(backend="pr_rerun"))
    cells = []
    for by_turn in True, False:
        shifts = np.array([first_shift(shaper, *group, labels, by_turn) for group in groups])
        cells.append(f"{shifts.mean():+.3f} ({(shifts > 0).sum()} up, {(shifts < 0).sum()} down)")
    print(f"{name:28}{cells[0]:28}{cells[1]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--questions", type=int, default=20)
    parser.add_argument("--model", help="for the logprob evaluator")
    arguments = parser.parse_args()
    records = list(map(json.loads, arguments.data.read_text(encoding="utf-8").splitlines()))
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    search, groups = make_tool(records), []
    for record in records[: arguments.questions]:
        query = queries(record)
        groups.append((record, [roll_out(tokenizer, search, map(query.get, r)) for r in GROUP]))
    print(f"{'Value of a passage':28}{'By turn':28}Without turns")
    with casi.Client.local() as client:
        for name, labels in LABELS.items():
            report(name, client, groups, labels)
    if arguments.model:
        from casi.context.probe import LogProbEvaluator

        with casi.Client.local(evaluator=LogProbEvaluator(arguments.model)) as client:
            report("logprob evaluator", client, groups)


if __name__ == "__main__":
    main()
