"""The cross-encoder scorer on a real model, against the same model called directly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import casi
from casi.plugins.loading import load

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "at what temperature does water boil"
TEXTS = {
    "boil": "At sea level, water boils at 100 degrees Celsius.",
    "freeze": "Water turns to ice at zero degrees.",
    "cats": "Cats sleep for most of the day. " * 200,  # longer than the model's 512 tokens
}


@pytest.fixture(scope="module")
def logits():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    network = AutoModelForSequenceClassification.from_pretrained(MODEL)
    with torch.no_grad():
        return {
            key: network(
                **tokenizer(QUERY, text, truncation=True, return_tensors="pt")
            ).logits.item()
            for key, text in TEXTS.items()
        }


def test_credit_goes_to_the_action_that_found_the_answer(logits):
    lists = [["cats", "boil"], ["freeze", "cats"], ["cats"]]
    actions = [casi.Action("", keys, texts=[TEXTS[key] for key in keys]) for keys in lists]
    rollouts = [casi.Rollout(actions, 0.0), casi.Rollout(actions[1:], 0.0)]
    group = casi.Group(rollouts, query=QUERY, options=casi.Options(top_k=2))
    with casi.Client.local(scorer=f"cross-encoder:{MODEL}") as client:
        result = client.assign(group)
        assert client.assign(replace(group, context={"step": "2"})).evaluator_calls == 0
        with pytest.raises(casi.CasiError, match="query"):
            client.assign(replace(group, query=""))
    assert result.evaluator_calls == 3
    assert result.evaluator.startswith(f"cross-encoder@{MODEL}/")
    values = [1 / (1 + np.exp(-logits[key])) for key in ("boil", "freeze")]
    assert result.rollouts[0].credits == pytest.approx([*values, 0], rel=1e-3)
    assert values[0] > 0.99


def test_rank_scores_alone_and_a_version_that_follows_the_weights(logits):
    plugin = load(f"cross-encoder:{MODEL}", {"provides": "rank_score"})
    assert not plugin.declaration.provides_value
    good, textless = casi.Candidate(QUERY, {}, "a", TEXTS["boil"]), casi.Candidate(QUERY, {}, "b")
    refusal, answer = plugin.call([textless, good])
    assert answer == pytest.approx({"rank_score": logits["boil"]}, abs=1e-3)
    assert "candidate 'b' has none" in str(refusal)
    assert isinstance(plugin.call([textless])[0], casi.CasiError)

    # A fresh one, since a tokenizer that has been used also saves its last padding.
    scorer = load(f"cross-encoder:{MODEL}", {}).instance
    assert plugin.declaration.version.endswith(scorer._digest())
    with torch.no_grad():
        list(scorer._model.parameters())[-1].add_(1)
    assert not scorer.version.endswith(scorer._digest())


def test_its_version_follows_its_tokenizer_and_configuration(tmp_path):
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    AutoModelForSequenceClassification.from_pretrained(MODEL).save_pretrained(tmp_path)

    def version(name=None, old="", new=""):
        if name:
            text = (tmp_path / name).read_text()
            assert old in text
            (tmp_path / name).write_text(text.replace(old, new))
        return load(f"cross-encoder:{tmp_path}", {}).declaration.version

    versions = [
        version(),
        version("tokenizer_config.json", '"model_max_length": 512', '"model_max_length": 16'),
        version("tokenizer_config.json", '"do_lower_case": true', '"do_lower_case": false'),
        version("tokenizer.json", '"water":', '"waterish":'),
        version("config.json", '"hidden_act": "gelu"', '"hidden_act": "relu"'),
    ]
    assert len(set(versions)) == len(versions)
    assert version() == versions[-1]
