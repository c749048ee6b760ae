import dataclasses
import itertools

import numpy as np
import pytest
import torch

import casi
from casi.context import LanguageModel, LogProbEvaluator
from casi.plugins.loading import load
from harness.servers import CasiServer
from tests.llm import tiny
from tests.llm.tiny import ANSWER, PASSAGES, QUESTION


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def test_leave_one_out_equals_plain_passes(model):
    raw = LogProbEvaluator(model).leave_one_out(QUESTION, PASSAGES, ANSWER)
    assert np.abs(raw).max() > 0.01
    assert raw == close(tiny.plain_leave_one_out(model, PASSAGES))


def test_leave_one_out_equals_captum(model):
    attr = pytest.importorskip("captum.attr", reason="verl's environment has no captum")

    def chat(*texts):
        kept = {label: text for label, text in zip(PASSAGES, texts, strict=True) if text}
        return model.tokenizer.decode(tiny.plain_prompt(model, kept))

    target = torch.tensor(model.answer_tokens(ANSWER))
    ablation = attr.LLMAttribution(attr.FeatureAblation(model.network), model.tokenizer)
    inputs = attr.TextTemplateInput(chat, values=list(PASSAGES.values()))
    theirs = ablation.attribute(inputs, target=target, forward_in_tokens=False).seq_attr
    raw = LogProbEvaluator(model).leave_one_out(QUESTION, PASSAGES, ANSWER)
    assert raw == close(theirs.cpu().numpy() / len(target))


def test_a_batch_may_mix_subsets_and_answers_in_any_order(model):
    cases = list(itertools.product(tiny.subsets(PASSAGES), [ANSWER, ANSWER[:11], "x"]))
    np.random.default_rng(0).shuffle(cases)
    values = LogProbEvaluator(model).evaluate([tiny.pool(*case) for case in cases * 2])
    assert values == close([tiny.plain_value(model, *case) for case in cases] * 2)


def test_each_shared_prefix_is_computed_once(model):
    subsets = tiny.subsets(PASSAGES)
    answer = model.answer_tokens(ANSWER)
    inputs = [tiny.plain_prompt(model, subset) + answer for subset in [{}, *subsets]]
    prefixes = {tuple(tokens[: n + 1]) for tokens in inputs for n in range(len(tokens))}
    fed = []
    model.network.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    LogProbEvaluator(model).evaluate([tiny.pool(subset) for subset in subsets])
    assert sum(fed) == len(prefixes)


def test_a_bad_pool_fails_alone(model):
    good = tiny.pool(PASSAGES)
    bad = {
        'context["answer"]': dataclasses.replace(good, context={}),
        "candidates' texts": dataclasses.replace(good, texts=None),
        "window of 1,024": tiny.pool({"1": "z" * 2000}),
        "characters cannot fit": tiny.pool(PASSAGES, answer="z" * 10**6),
    }
    *errors, value, empty = LogProbEvaluator(model).evaluate(
        [*bad.values(), good, tiny.pool(PASSAGES, answer="")]
    )
    for cause, error in zip(bad, errors, strict=True):
        assert isinstance(error, casi.InvalidInputError)
        assert cause in str(error)
    assert value == close(tiny.plain_value(model, PASSAGES))
    assert empty == 0


def test_overflow_is_an_error_and_not_a_number(model):
    model.network.lm_head.weight.data.fill_(torch.inf)
    probe = LogProbEvaluator(model)
    assert isinstance(probe.evaluate([tiny.pool(PASSAGES)])[0], casi.EvaluatorError)
    with pytest.raises(casi.EvaluatorError, match="not finite"):
        probe.leave_one_out(QUESTION, PASSAGES, ANSWER)


def test_it_follows_a_model_in_training_and_leaves_it_so(device):
    network = tiny.network(attention_dropout=0.5).to(device).train()
    network.lm_head.eval()
    model = LanguageModel(network, tiny.tokenizer())
    probe = LogProbEvaluator(model)
    before = probe.version, probe.evaluate([tiny.pool(PASSAGES)])
    network.model.layers[0].mlp.up_proj.weight.data *= 2
    after = probe.version, probe.evaluate([tiny.pool(PASSAGES)])
    assert network.training
    assert not network.lm_head.training
    network.eval()
    assert after[1] == close([tiny.plain_value(model, PASSAGES)])
    assert after[1] != close(before[1])
    assert after[0] != before[0]


def test_a_live_model_is_hashed_once_and_never_gets_a_stale_answer(model, monkeypatch):
    hashes, fingerprint = [], model.fingerprint
    monkeypatch.setattr(model, "fingerprint", lambda: hashes.append(1) or fingerprint())
    action = casi.Action(keys=list(PASSAGES), texts=list(PASSAGES.values()))
    group = casi.Group(
        [casi.Rollout([action], 0.0)],
        query=QUESTION,
        context={"answer": ANSWER},
        options=casi.Options(backend="pr_rerun", fusion="rrf"),
    )
    weights = model.network.lm_head.weight
    with casi.Client.local(evaluator=LogProbEvaluator(model)) as client:
        assert [client.assign(group).evaluator_calls for _ in range(2)] == [1, 0]
        for fused in False, True:
            weights.grad = torch.rand_like(weights)
            torch.optim.AdamW([weights], lr=0.1, fused=fused).step()
            result = client.assign(group)
            assert result.evaluator_calls == 1
            assert result.rollouts[0].value == close(tiny.plain_value(model, PASSAGES))
        with torch.no_grad():
            weights[0, 1] += 1
        assert client.assign(group).evaluator_calls == 1
    assert hashes == [1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near(folder, device, dtype):
    pools = [tiny.pool(subset) for subset in tiny.subsets(PASSAGES)]
    half = LogProbEvaluator(folder, device=device, dtype=dtype)
    assert half.evaluate(pools) == pytest.approx(
        LogProbEvaluator(folder, device=device).evaluate(pools), abs=0.1
    )


def test_only_a_cpu_asks_for_small_batches(folder, device):
    declared = load(f"logprob:{folder}", {"device": device}).declaration
    assert declared.max_batch_size == {"cpu": 32, "cuda": 0}[device]


def test_through_the_service(folder):
    model = LanguageModel.load(folder, device="cpu")
    actions = [
        casi.Action(keys=[key], rank_scores=[-float(key)], texts=[text])
        for key, text in PASSAGES.items()
    ]

    def group(**options):
        rollouts, context = [casi.Rollout(actions, 0.0)], {"answer": ANSWER}
        options = casi.Options(**options)
        return casi.Group(rollouts, query=QUESTION, context=context, options=options)

    flags = "--backend", "pr_rerun", "--evaluator", f"logprob:{folder}"
    with CasiServer(*flags) as server, casi.Client(server.address) as client:
        loo = client.assign(group(method="loo"))
        shapley = client.assign(group(method="shapley"))
    assert loo.rollouts[0].credits == close(tiny.plain_leave_one_out(model, PASSAGES))
    assert shapley.rollouts[0].credits.sum() == close(tiny.plain_value(model, PASSAGES))
    assert (loo.evaluator_calls, shapley.evaluator_calls) == (5, 15 - 5)
    assert model.fingerprint() in loo.evaluator
