"""An older verl's own batch, default configuration and `compute_advantage`."""

from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.ray_trainer import compute_advantage

import casi
from casi.trainers.verl_classic import shift_advantages
from tests.trainers.adapters import episodes
from tests.trainers.adapters.episodes import ANSWERS, EPISODES, TOKENIZER

SHUFFLED = [EPISODES[n] for n in (2, 0, 3, 1)]  # as when verl balances the batch


def labels(row):
    return casi.HoldsAnswer(row["reward_model"]["ground_truth"])


@pytest.fixture
def trainer():
    config = OmegaConf.load(files("verl.trainer") / "config/ppo_trainer.yaml")
    config.algorithm.adv_estimator = "grpo"
    return SimpleNamespace(config=config, tokenizer=TOKENIZER, global_steps=1)


def padded(rows, value, side="right"):
    tensors = pad_sequence(list(map(torch.tensor, rows)), True, value, side)
    return torch.nn.functional.pad(tensors, (2, 0) if side == "left" else (0, 2), value=value)


def with_advantages(trainer):
    questions, searches, rewards, signs = zip(*SHUFFLED, strict=True)
    ids, masks = zip(*map(episodes.response, searches), strict=True)
    prompts = padded(map(episodes.prompt, questions), TOKENIZER.pad_token_id, "left")
    responses = padded(ids, TOKENIZER.pad_token_id)
    input_ids = torch.cat([prompts, responses], 1)
    scores = torch.zeros(responses.shape)
    scores[:, 0] = torch.tensor(rewards)
    batch = DataProto.from_dict(
        {
            "input_ids": input_ids,
            "responses": responses,
            "attention_mask": (input_ids != TOKENIZER.pad_token_id).long(),
            "loss_mask": torch.cat([torch.zeros_like(prompts), padded(masks, 0)], 1),
            "token_level_rewards": scores,
            "values": torch.rand(responses.shape),
        },
        {
            "uid": np.array([f"uid-{n}" for n in questions], object),
            "reward_model": np.array(
                [{"ground_truth": {"target": [ANSWERS[n]]}} for n in questions]
            ),
            "turn_scores": np.array(signs),
        },
    )
    algorithm = trainer.config.algorithm
    return compute_advantage(
        batch,
        algorithm.adv_estimator,
        lam=0.9,
        multi_turn=True,
        norm_adv_by_std_in_grpo=algorithm.norm_adv_by_std_in_grpo,
        config=algorithm,
    )


def trained(batch, name="advantages"):
    masks = batch.batch["loss_mask"][:, -batch.batch["responses"].shape[1] :]
    return [row[mask == 1].tolist() for row, mask in zip(batch.batch[name], masks, strict=True)]


@pytest.mark.parametrize("standardised", [False, True])
@pytest.mark.parametrize(
    "credit", [{"labels": labels}, {"scores": lambda row, ids, mask: row["turn_scores"]}]
)
def test_each_turn_is_shifted_by_its_credit(client, trainer, standardised, credit):
    trainer.config.algorithm.norm_adv_by_std_in_grpo = standardised
    batch = with_advantages(trainer)
    metrics = shift_advantages(trainer, batch, episodes.shaper(client), **credit)
    assert trained(batch) == [episodes.expected(*each[1:], standardised) for each in SHUFFLED]
    assert [len(set(row)) for row in trained(batch, "returns")] == [1] * 4
    assert metrics["casi/shaped_rollouts"] == 4


def test_with_no_trust_the_advantages_are_grpos_bit_for_bit(client, trainer):
    batch = with_advantages(trainer)
    shift_advantages(trainer, batch, casi.trainers.Shaper(client, trust=0.0), labels=labels)
    assert torch.equal(batch.batch["advantages"], with_advantages(trainer).batch["advantages"])


def test_a_critics_advantages_are_refused(client, trainer):
    trainer.config.algorithm.adv_estimator = "gae"
    with pytest.raises(casi.InvalidInputError, match="differ by token"):
        shift_advantages(trainer, with_advantages(trainer), episodes.shaper(client), labels=labels)


def test_later_releases_mark_tool_output_in_the_response_mask(client, trainer):
    batch = with_advantages(trainer)
    mask = batch.batch.pop("loss_mask")
    batch.batch["response_mask"] = mask[:, -batch.batch["responses"].shape[1] :]
    shift_advantages(trainer, batch, episodes.shaper(client), labels=labels)
    batch.batch["loss_mask"] = mask
    assert trained(batch) == [episodes.expected(*each[1:], True) for each in SHUFFLED]


def test_a_forks_own_mask_may_be_named(client, trainer):
    batch, shaper = with_advantages(trainer), episodes.shaper(client)
    batch.batch["policy_mask"] = batch.batch["loss_mask"]
    with pytest.raises(casi.InvalidInputError, match="policy_mask"):
        shift_advantages(trainer, batch, shaper, mask="polcy_mask", labels=labels)
    shift_advantages(trainer, batch, shaper, mask="policy_mask", labels=labels)
    assert trained(batch) == [episodes.expected(*each[1:], True) for each in SHUFFLED]


def test_dropping_equal_rewards_is_logged_once(client, trainer, caplog):
    trainer.config.algorithm.filter_groups = {"enable": True}
    for _ in range(2):
        shift_advantages(trainer, with_advantages(trainer), episodes.shaper(client), labels=labels)
    assert caplog.text.count("algorithm.filter_groups") == 1
