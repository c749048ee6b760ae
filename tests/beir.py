"""A tiny collection in BEIR's layout, for the training benchmark."""

import json

import numpy as np

TOPICS, DOCUMENTS = 12, 96


def write_collection(folder):
    """A document has its topic's words among stray ones. So has a query, with more strays."""
    rng = np.random.default_rng(0)

    def text(topic, own, stray):
        words = [f"t{topic}w{n}" for n in rng.choice(12, own, replace=False)]
        return " ".join(words + [f"stray{n}" for n in rng.choice(300, stray, replace=False)])

    corpus = [{"_id": n, "title": None, "text": text(n % TOPICS, 6, 22)} for n in range(DOCUMENTS)]
    queries = [{"_id": f"q{topic}", "text": text(topic, 2, 8)} for topic in range(TOPICS)]
    queries.append({"_id": "unjudged", "text": "t1w1"})
    (folder / "qrels").mkdir(parents=True)
    for name, rows in ("corpus", corpus), ("queries", queries):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    judged = "".join(f"q{n % TOPICS}\t{n}\t1\n" for n in range(DOCUMENTS))
    (folder / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    return folder
