import pytest
import torch

from casi.context import Decoding
from casi.context.decoding import write_answer
from tests.llm import tiny
from tests.llm.tiny import PASSAGES, QUESTION

HEAVY = ["2", "3"]


def write(model, seed, away_from=HEAVY, **settings):
    decoding = Decoding(max_new_tokens=16, **settings)
    return write_answer(model, QUESTION, PASSAGES, decoding, seed=seed, away_from=away_from)


@pytest.fixture(autouse=True)
def _show_tokens(model, monkeypatch):
    """A random model writes broken UTF-8, in which different tokens would read the same."""
    monkeypatch.setattr(model.tokenizer, "decode", lambda tokens, **_: str(tokens))


def plain_sampling(model, seed):
    prompt = torch.tensor([tiny.plain_prompt(model, PASSAGES)], device=model.network.device)
    torch.manual_seed(seed)
    output = model.network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=True,
        temperature=0.7,
        top_k=0,
        max_new_tokens=16,
    )
    return str(output[0, prompt.shape[1] :].tolist())


@torch.no_grad()
def steered_by_definition(model, seed, alpha, eta, temperature):
    heavy = {label: PASSAGES[label] for label in HEAVY}
    rest = {label: text for label, text in PASSAGES.items() if label not in HEAVY}
    torch.manual_seed(seed)
    answer = []

    def logits(passages):
        tokens = [tiny.plain_prompt(model, passages) + answer]
        return model.network(torch.tensor(tokens, device=model.network.device)).logits[:, -1]

    while len(answer) < 16 and model.tokenizer.eos_token_id not in answer:
        p = logits(PASSAGES).softmax(-1)
        steered = logits(PASSAGES) + alpha * (logits(rest) - logits(heavy))
        steered[p < eta * p.max()] = -torch.inf
        token = (
            (steered / temperature).softmax(-1).multinomial(1) if temperature else steered.argmax()
        )
        answer.append(token.item())
    return str(answer)


@pytest.mark.parametrize("seed", range(3))
def test_with_alpha_and_eta_zero_steering_is_plain_sampling(model, seed):
    assert write(model, seed, alpha=0, eta=0) == plain_sampling(model, seed)


@pytest.mark.parametrize("away_from", [[], list(PASSAGES)])
def test_with_nothing_to_contrast_sampling_is_plain(model, away_from):
    assert write(model, 0, away_from) == plain_sampling(model, 0)


@pytest.mark.parametrize(
    ("alpha", "eta", "temperature"), [(0.5, 0.1, 0.7), (2, 0, 0.7), (0, 0.5, 1), (0.5, 0.1, 0)]
)
def test_steering_follows_its_definition(model, alpha, eta, temperature):
    answer = write(model, 1, alpha=alpha, eta=eta, temperature=temperature)
    assert answer == steered_by_definition(model, 1, alpha, eta, temperature)
    assert answer != write(model, 1, [], temperature=temperature)


def test_the_models_own_sampling_settings_do_not_apply(model):
    expected = plain_sampling(model, 0)
    model.network.generation_config.update(
        do_sample=True, top_k=2, top_p=0.3, min_p=0.5, repetition_penalty=3.0, num_beams=2
    )
    assert write(model, 0, []) == expected


def test_the_callers_random_state_is_left_alone(model, device):
    torch.manual_seed(5)
    expected = torch.rand(3, device=device)
    torch.manual_seed(5)
    write(model, 0)
    assert torch.equal(torch.rand(3, device=device), expected)
