"""Every model that is accepted equals plain forward passes, over its whole window."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config

from casi import InvalidInputError
from casi.context import Decoding, LanguageModel, LogProbEvaluator
from casi.context.decoding import write_answer
from casi.context.families import ATTENTION_FAMILIES, HYBRID_FAMILIES
from casi.context.prefixes import PrefixCache
from tests.llm import families, tiny
from tests.llm.families import WINDOW, long_rope
from tests.llm.tiny import ANSWER, QUESTION

UNLISTED = ["falcon_mamba", "gpt_neo", "mamba", "mamba2", "mpt", "nemotron_h", "openai-gpt", "rwkv"]
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": WINDOW // 2}
MODELS = {
    **{name: (name, {}) for name in [*sorted(ATTENTION_FAMILIES | HYBRID_FAMILIES), *UNLISTED]},
    "gpt_neo": ("gpt_neo", {"num_layers": 2, "attention_types": [[["global", "local"], 1]]}),
    "falcon-alibi": ("falcon", {"alibi": True}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-longrope": ("llama", long_rope(400)),
    "phi3-longrope": ("phi3", long_rope(400)),
    "phimoe-longrope": ("phimoe", long_rope(400, short_mscale=1.0, long_mscale=1.5)),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
}


def load(name):
    family, settings = MODELS[name]
    return LanguageModel(families.network(family, **settings), tiny.tokenizer())


def filling(model, length):
    """Three passages that, with the prompt and the answer, make `length` tokens."""
    rng = np.random.default_rng(length)
    passages = {"1": "z", "2": "z", "3": "z"}
    used = len(tiny.plain_prompt(model, passages) + model.answer_tokens(ANSWER))
    parts = np.array_split(rng.choice(list("0123456789"), length - used), 3)
    passages = {key: "z" + "".join(part) for key, part in zip(passages, parts, strict=True)}
    assert len(tiny.plain_prompt(model, passages) + model.answer_tokens(ANSWER)) == length
    return passages


def assert_equals_plain_passes(model, passages):
    subsets = tiny.subsets(passages)
    values = LogProbEvaluator(model).evaluate([tiny.pool(subset) for subset in subsets])
    plain = np.array([tiny.plain_log_prob(model, subset) for subset in [{}, *subsets]])
    assert np.abs(values).max() > 2e-3, "the passages must matter"
    assert values == pytest.approx(plain[1:] - plain[0], abs=1e-4)


@torch.no_grad()
def assert_decodes_as_plain_passes(model, prompt):
    """One token at a time, as steering asks for them."""
    cache, answer = PrefixCache(model.network), model.answer_tokens(ANSWER)
    for tokens in (prompt + answer[:n] for n in range(4)):
        plain = model.network(torch.tensor([tokens])).logits[0, -1:]
        assert (cache.logits(tokens) - plain).abs().max() < 1e-4 * max(1, plain.abs().max())


@pytest.mark.parametrize("name", MODELS)
def test_a_family_equals_plain_passes(name):
    model = load(name)
    passages = filling(model, WINDOW)
    assert_equals_plain_passes(model, passages)
    assert_decodes_as_plain_passes(model, tiny.plain_prompt(model, passages))

    short = filling(model, 200)
    cache, decoding = PrefixCache(model.network), Decoding(max_new_tokens=3)
    write_answer(model, QUESTION, short, decoding, seed=0, away_from=["1"], cache=cache)
    raw = LogProbEvaluator(model).leave_one_out(QUESTION, short, ANSWER, cache)
    assert raw == pytest.approx(tiny.plain_leave_one_out(model, short), abs=1e-4)


@pytest.mark.parametrize("name", [name for name in MODELS if "longrope" in name])
def test_long_rope_on_each_side_of_its_switch(name):
    model = load(name)
    for length in 400, 401, 402:
        assert_equals_plain_passes(model, filling(model, length))
    prompt = tiny.plain_prompt(model, filling(model, 450))[:398]
    assert_decodes_as_plain_passes(model, prompt)
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(8):
            tokens.append(model.network(torch.tensor([tokens])).logits[0, -1].argmax().item())
        settings = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
        assert PrefixCache(model.network).generate(prompt, **settings) == tokens[398:]


def test_phi3_at_its_real_lengths():
    network = families.network("phi3", max_position_embeddings=8192, **long_rope(4096))
    model = LanguageModel(network, tiny.tokenizer())
    assert_equals_plain_passes(model, filling(model, 4500))


def test_a_model_that_also_reads_images():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=families.network("gemma3_text").config,
        vision_config=vision | {"num_hidden_layers": 1},
    )
    model = LanguageModel(AutoModelForCausalLM.from_config(config).eval(), tiny.tokenizer())
    assert_equals_plain_passes(model, filling(model, WINDOW))


@pytest.mark.parametrize("name", ["gemma4_text", "phi3-longrope"])
def test_prefixes_are_still_reused(name):
    model, fed = load(name), []
    passages = filling(model, WINDOW)
    model.network.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    LogProbEvaluator(model).leave_one_out(QUESTION, passages, ANSWER)
    assert sum(fed) < 2.5 * WINDOW  # plain passes would take more than 3 windows


@pytest.mark.parametrize(
    ("family", "settings"), [("bert", {}), ("gemma3_text", {"use_bidirectional_attention": True})]
)
def test_a_model_that_looks_ahead_is_refused(family, settings):
    with pytest.raises(InvalidInputError, match="would see the answer"):
        LanguageModel(families.network(family, **settings), tiny.tokenizer())
