"""How well the probe finds the supporting passages among a question's own distractors.

    python -m benchmarks.context_auc musique.jsonl scores.jsonl -k 5

The probe scores the model's own greedy answer, and the gold final answer. BM25 and cosine compare
the question with each passage. It resumes from its output file. Needs rank-bm25.
"""

import argparse
import json
import random
import re
from pathlib import Path

import numpy as np
from rank_bm25 import BM25Okapi
from sklearn.metrics import roc_auc_score

from benchmarks.context_models import add_model_arguments, load_model
from casi import Pool
from casi.audit.bootstrap import mean_interval
from casi.context.decoding import write_answer
from casi.context.embeddings import load_embedder
from casi.context.probe import LogProbEvaluator
from casi.context.settings import Decoding


def words(text):
    return re.findall(r"\w+", text.casefold())


def draw_context(record, k):
    """Indices of the supporting passages and of enough distractors, in random order."""
    rng = random.Random(record["id"])
    supporting = [i for i, doc in enumerate(record["docs"]) if doc["is_supporting"]]
    others = [i for i, doc in enumerate(record["docs"]) if not doc["is_supporting"]]
    return rng.sample(supporting + rng.sample(others, k - len(supporting)), k)


def probe_scores(probe, question, passages, answers):
    """Leave-one-out for each answer, in one batch, so that the answers share their prompts."""
    subsets = [[label for label in passages if label != gone] for gone in [None, *passages]]
    pools = [
        Pool(question, {"answer": y}, keys, np.zeros(len(keys)), texts=[passages[k] for k in keys])
        for y in answers
        for keys in subsets
    ]
    values = np.array(probe.evaluate(pools), dtype=float).reshape(len(answers), -1)
    return values[:, :1] - values[:, 1:]


def score(record, k, model, embed):
    question, chosen = record["question"], draw_context(record, k)
    texts = [f"{doc['title']}: {doc['text']}" for doc in record["docs"]]
    passages = {str(n): texts[i] for n, i in enumerate(chosen, 1)}
    greedy = Decoding(temperature=0, max_new_tokens=32)
    answers = [write_answer(model, question, passages, greedy, seed=0), record["answers"][-1][0]]
    own, gold = probe_scores(LogProbEvaluator(model), question, passages, answers)
    vectors = embed([question, *passages.values()], normalize_embeddings=True)
    scores = {
        "probe, own answer": own,
        "probe, gold answer": gold,
        "BM25": BM25Okapi(list(map(words, texts))).get_scores(words(question))[chosen],
        "cosine": vectors[1:] @ vectors[0],
    }
    needed = [record["docs"][i]["is_supporting"] for i in chosen]
    return {name: roc_auc_score(needed, values) for name, values in scores.items()}


def report(aucs):
    print(f"{len(aucs)} questions: mean AUC, and its paired difference from BM25 and from cosine")
    columns = {name: np.array([each[name] for each in aucs]) for name in aucs[0]}
    for name, values in columns.items():
        intervals = [mean_interval(values - by) for by in (0, columns["BM25"], columns["cosine"])]
        print(f"{name:20}", *(f"{i.estimate:6.3f} [{i.low:.3f}, {i.high:.3f}]" for i in intervals))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--questions", type=int, default=40)
    parser.add_argument("-k", type=int, default=5)
    add_model_arguments(parser)
    arguments = parser.parse_args()

    model, embed = load_model(arguments), load_embedder(arguments.embedder)
    setup = [model.fingerprint(), arguments.embedder, arguments.k]
    records = list(map(json.loads, arguments.file.read_bytes().splitlines()))[: arguments.questions]
    with arguments.output.open("a+", buffering=1) as output:
        output.seek(0)
        done = {id: aucs for made_with, id, aucs in map(json.loads, output) if made_with == setup}
        for record in records:
            if record["id"] not in done:
                done[record["id"]] = score(record, arguments.k, model, embed)
                print(json.dumps([setup, record["id"], done[record["id"]]]), file=output)
    report([done[record["id"]] for record in records])


if __name__ == "__main__":
    main()
