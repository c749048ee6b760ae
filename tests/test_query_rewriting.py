"""The training comparison in examples/query_rewriting."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import casi

EXAMPLE = Path(__file__).parents[1] / "examples" / "query_rewriting"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module


@pytest.fixture
def beir(tmp_path):
    """Each query names its topic, among distracting words that other documents hold."""
    rng = np.random.default_rng(0)

    def text(topic, noise):
        return " ".join([f"topic{topic}", *(f"noise{n}" for n in rng.choice(12, noise))])

    corpus = [{"_id": f"d{n}", "text": text(n % 12, 8)} for n in range(72)]
    queries = [{"_id": f"q{n}", "text": text(n, 4)} for n in range(12)]
    queries.append({"_id": "unjudged", "text": "topic1"})
    for name, rows in ("corpus", corpus), ("queries", queries):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "qrels").mkdir()
    judged = "".join(f"q{n % 12}\td{n}\t1\n" for n in range(72))
    (tmp_path / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    return tmp_path


def test_a_rewrite_retrieves_what_bm25s_does(example, beir):
    collection = example("collection").Collection(beir)
    tasks = collection.tasks(100)
    assert len(tasks) == 12
    for task in tasks:
        flags = np.random.default_rng(0).random((3, len(task.words))) < 0.5
        for kept, (keys, scores, _) in zip(flags, task.search(flags), strict=True):
            words = np.array(task.words)[kept].tolist()
            [best] = collection.index.retrieve([words], k=20, show_progress=False).scores
            np.testing.assert_allclose(scores, best[best > 0], rtol=1e-5)
            np.testing.assert_allclose(scores, collection.index.get_scores(words)[keys], rtol=1e-5)


def test_the_gradient_is_that_of_the_weighted_log_likelihood(example, beir):
    [task] = example("collection").Collection(beir).tasks(1)
    policy, rng = example("policy").Policy(task.features.shape[1], 0.1), np.random.default_rng(0)
    rewrites, advantages = policy.sample(task, 3, rng), rng.normal(size=(3, 5))
    gradient, direction = policy.gradient(task, rewrites, advantages), rng.normal(size=(5, 12))

    def objective(step):
        policy.weights = step * direction
        keep = policy.probabilities(task)
        return (advantages * np.log(np.where(rewrites, keep, 1 - keep)).sum(axis=2)).sum() / 3

    slope = (objective(1e-6) - objective(-1e-6)) / 2e-6
    assert slope == pytest.approx((gradient * direction).sum(), rel=1e-5)


def test_training_through_the_service_raises_held_out_reward(example, beir, server):
    training, tasks = example("training"), example("collection").Collection(beir).tasks(12)
    with casi.Client(server.address) as client:
        run = training.train(client, training.Settings("shapley", 0.3), 0, 20, tasks[:8], tasks[8:])
    assert run.rewards[-1].mean() > run.rewards[0].mean() + 0.2
    assert run.evaluator_calls > 0


def test_the_report_gives_intervals_and_the_first_step_to_reach_broadcast(example):
    def runs(*curve):
        return np.array([[[value + seed] * 3 for value in curve] for seed in (-0.1, 0.1)])

    rewards = {"broadcast": runs(1, 2, 3), "loo": runs(1, 1, 2), "shapley": runs(1, 3, 4)}
    table = example("report").table(rewards, dict.fromkeys(rewards, 1234), [0, 50, 100])
    loo, shapley = (line.strip("| ").split(" | ") for line in table.splitlines()[-2:])
    assert loo[:3] == ["loo", "2.000 ± 1.271", "-1.000 [-1.000, -1.000]"]
    assert loo[4] == "not reached"
    assert shapley[3:] == ["+1.000 [+1.000, +1.000]", "50", "1,234"]


def test_a_folder_that_is_not_beir_is_refused(tmp_path):
    command = [sys.executable, EXAMPLE / "compare.py", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 2
    assert "is not a BEIR folder" in finished.stderr


def test_a_null_title_adds_no_word_and_accents_match_in_either_form(example, beir):
    document = {"_id": "d0", "title": None, "text": "cafe\u0301 topic0"}
    (beir / "corpus.jsonl").write_text(json.dumps(document))
    words = example("collection").Collection(beir).index.vocab_dict
    assert set(words) - {""} == {"caf\u00e9", "topic0"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"_id": 1, "text": "a"}\n\n{"_id": 2}', "queries.jsonl, line 3: .*missing.*text"),
        ("```json", "queries.jsonl, line 1: JSON is malformed"),
        ("\n", "queries.jsonl is empty"),
    ],
)
def test_a_bad_file_is_named_with_its_line(example, beir, content, message):
    (beir / "queries.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        example("collection").Collection(beir).tasks(5)
