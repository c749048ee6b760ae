import json
import os
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch

import casi
from casi.files import read_groups
from casi.trainers import read_record
from casi.trainers.trl import value_reward
from harness.servers import CasiServer, free_port
from tests.trainers import world
from tests.trainers.trl import job
from tests.trainers.trl.job import logged, one_step

ROLLOUTS = [actions for group in job.GROUPS.values() for actions in group]
LOSSES = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"]


@pytest.fixture
def shaper(server):
    shaper = world.shaper(server.address)
    with shaper.client:
        yield shaper


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The advantages that TRL itself gives the scripted rollouts."""
    return one_step(job.build(tmp_path_factory.mktemp("plain")))


def expected(client, plain, **style):
    in_turns = "tool_output" in style
    shifts = [each for g in job.GROUPS.values() for each in world.shifts(client, g, in_turns)]
    rows = []
    for actions, advantage, shift in zip(ROLLOUTS, plain, shifts, strict=True):
        _, owners, mask = world.written(actions, **style)
        rows.append((advantage + np.append(shift, 0)[owners]) * mask)
    return padded(rows)


def padded(rows):
    return np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])


def test_beta_zero_gives_the_weights_of_plain_grpo_and_the_default_does_not(server, tmp_path):
    def weights(shaper):
        trainer = job.build(tmp_path, shaper, {"max_steps": 3})
        trainer.train()
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    plain = weights(None)
    assert torch.equal(weights(world.shaper(server.address, options=casi.Options(beta=0))), plain)
    assert not torch.allclose(weights(world.shaper(server.address)), plain, atol=1e-4)


@pytest.mark.parametrize("loss_type", LOSSES)
def test_each_tokens_gradient_follows_its_actions_advantage(shaper, plain, tmp_path, loss_type):
    trainer = job.build(tmp_path, shaper, {"loss_type": loss_type})
    score, gradients = trainer._get_per_token_logps_and_entropies, {}

    def watched(model, input_ids, attention_mask, width, **rest):
        log_probabilities, *others = score(model, input_ids, attention_mask, width, **rest)

        def keep(gradient):
            for ids, mask, row in zip(input_ids, attention_mask.bool(), gradient, strict=True):
                gradients[tuple(ids[mask].tolist())] = -row[mask[-width:]].numpy()

        log_probabilities.register_hook(keep)
        return log_probabilities, *others

    trainer._get_per_token_logps_and_entropies = watched
    trainer.train()
    prompts = [prompt for prompt, group in job.GROUPS.items() for _ in group]
    rows = zip(prompts, ROLLOUTS, expected(shaper.client, plain), strict=True)
    for prompt, actions, advantages in rows:
        gradient = gradients[(*world.TOKENIZER.encode(prompt), *world.written(actions)[0])]
        advantages = advantages[: len(gradient)]
        assert len(set(advantages)) > 1 or len(set(actions)) < 2
        scale = gradient @ advantages / (advantages @ advantages)
        assert scale > 0
        np.testing.assert_allclose(gradient / scale, advantages, atol=1e-5)


def test_two_processes_get_the_advantages_of_one_and_share_every_error(server, shaper, tmp_path):
    alone = one_step(job.build(tmp_path, shaper))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = ["-m", job.__name__, server.address, f"127.0.0.1:{free_port()}", tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, *loopback, *script], env=environment, check=True, timeout=600)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    # Six rows each, so the second group has two rollouts on either rank.
    assert np.array_equal(padded(ranks[0]["advantages"] + ranks[1]["advantages"]), alone)
    assert np.array_equal(
        padded(ranks[0]["agent"] + ranks[1]["agent"]), job.agents_step(tmp_path, server.address)
    )
    assert sorted(ranks[0]["searched"] + ranks[1]["searched"]) == sorted(world.INDEX)
    assert [len(group.rollouts) for group in read_groups(tmp_path / "groups.jsonl")] == [4, 4, 4]
    assert ranks[0]["errors"] == ranks[1]["errors"]
    retrieval, outage = ranks[0]["errors"]
    assert "ZeroDivisionError" in retrieval
    assert outage.startswith("UnavailableError")


def test_tool_output_is_not_searched_gets_no_advantage_and_sets_the_turns(shaper, plain, tmp_path):
    style = {"tool_output": "<search>red</search>"}
    advantages = one_step(job.build(tmp_path, shaper, rollout_func=job.scripted(**style)))
    np.testing.assert_allclose(advantages, expected(shaper.client, plain, **style), atol=1e-6)


@pytest.mark.parametrize("masked", [False, True])
def test_a_cut_off_action_is_shared_text_unless_trl_masks_it(shaper, plain, tmp_path, masked):
    style = {"ending": "<search>red"}
    config = {"mask_truncated_completions": masked}
    advantages = one_step(job.build(tmp_path, shaper, config, rollout_func=job.scripted(**style)))
    wanted = expected(shaper.client, plain, **style) * (not masked)
    np.testing.assert_allclose(advantages, wanted, atol=1e-6)


def test_rewards_see_the_snapshot_and_a_rollout_with_none_stays_at_zero(server, tmp_path):
    def reward(snapshot, prompts, **_):
        assert [[action.key for action in each] for each in snapshot] == ROLLOUTS
        assert "d1" not in repr(snapshot)
        rewards = [sum(action.values.sum() for action in each) for each in snapshot]
        return [None, *rewards[1:8], *[None] * 4]

    record = tmp_path / "groups.jsonl"
    trainer = job.build(tmp_path, world.shaper(server.address, record=record), reward_funcs=reward)
    advantages = one_step(trainer)
    assert advantages.any(axis=1).tolist() == [False, *[True] * 7, *[False] * 4]
    first, second = read_groups(record)
    assert (first.id, first.query, second.id) == ("train-0/0", "first", "train-0/1")
    assert [rollout.reward for rollout in first.rollouts] == [5.5, 0, 14.5]
    assert logged(trainer, "casi/reward_mismatches") == 1  # this reward counts "red" twice


def test_a_rollout_function_can_bring_its_own_snapshots(shaper, plain, tmp_path):
    def rollout(prompts, trainer):
        output = job.scripted()(prompts, trainer)
        labels = [world.LABELS] * len(prompts)
        return output | {
            "snapshot": casi.Retriever(world.search).capture(output["actions"], labels)
        }

    trainer = job.build(tmp_path, shaper, rollout_func=rollout, retriever=None, labels=None)
    np.testing.assert_allclose(one_step(trainer), expected(shaper.client, plain), atol=1e-6)


def test_statistics_reach_the_trainers_log_in_training_and_evaluation(tmp_path):
    config = {"num_generations_eval": 2, "per_device_eval_batch_size": 4}
    held_out = datasets.Dataset.from_dict({"prompt": ["first", "third"]})
    with CasiServer() as cold:
        trainer = job.build(tmp_path, world.shaper(cold.address), config, eval_dataset=held_out)
        trainer.train()
        assert logged(trainer, "casi/evaluator_calls") == cold.metric("casi_evaluator_calls_total")
        trainer.evaluate()
    assert logged(trainer, "casi/evaluator_calls") > 0
    assert logged(trainer, "casi/shaped_rollouts") == 8
    assert logged(trainer, "casi/reward_mismatches") == 0
    assert logged(trainer, "casi/groups") == 3
    assert logged(trainer, "eval_casi/groups") == 2


def test_an_outage_raises_unless_falling_back_was_chosen(plain, tmp_path):
    def build(reward, **settings):
        shaper = world.shaper(f"127.0.0.1:{free_port()}", timeout=0.2, **settings)
        return job.build(tmp_path, shaper, reward_funcs=reward)

    with pytest.raises(casi.UnavailableError):
        build(job.true_reward).train()
    with pytest.raises(casi.UnavailableError):
        build(value_reward, fall_back_on=casi.UnavailableError).train()
    trainer = build(job.true_reward, fall_back_on=casi.UnavailableError)
    lengths = [len(world.written(actions)[0]) for actions in ROLLOUTS]
    assert np.array_equal(one_step(trainer), padded(list(map(np.full, lengths, plain))))
    assert logged(trainer, "casi/fallback_groups") == 3


def test_trls_own_sampling_from_a_chat_prompt_is_ordinary_input(server, tmp_path, monkeypatch):
    monkeypatch.setattr(world.TOKENIZER, "chat_template", "{{ messages[-1].content }}")
    chats = [[{"role": "user", "content": prompt}] for prompt in job.GROUPS]
    shaper = world.shaper(server.address, record=tmp_path / "groups.jsonl")
    shaper.find = lambda text: [(i, i + 2) for i in range(0, len(text) - 2, 8)]
    trainer = job.build(
        tmp_path,
        shaper,
        {"max_completion_length": 16},
        train_dataset=datasets.Dataset.from_dict({"prompt": chats}),
        rollout_func=None,
        retriever=casi.Retriever(lambda text: world.search(list(world.INDEX)[ord(text[0]) % 4])),
    )
    assert np.isfinite(one_step(trainer)).all()
    assert logged(trainer, "casi/shaped_rollouts") > 0
    assert [group.query for group in read_groups(tmp_path / "groups.jsonl")] == list(job.GROUPS)


def test_settings_that_cannot_work_are_refused(shaper, tmp_path):
    with pytest.raises(casi.InvalidInputError, match="erases per-action credit"):
        job.build(tmp_path, shaper, {"importance_sampling_level": "sequence"})
    with pytest.raises(casi.InvalidInputError, match="pass a retriever"):
        job.build(tmp_path, shaper, retriever=None, rollout_func=None)
    with pytest.raises(casi.InvalidInputError, match="must return a `snapshot`"):
        job.build(tmp_path, shaper, retriever=None, labels=None).train()


@pytest.mark.parametrize("scale_rewards", ["none", "group"])
def test_shifts_are_in_the_unit_of_the_advantages(shaper, tmp_path, scale_rewards):
    def advantages(scale):
        def reward(**columns):
            return [scale * each for each in job.true_reward(**columns)]

        return one_step(
            job.build(tmp_path, shaper, {"scale_rewards": scale_rewards}, reward_funcs=reward)
        )

    factor, tolerance = (0.01, 1e-7) if scale_rewards == "none" else (1, 0.02)
    np.testing.assert_allclose(advantages(0.01), factor * advantages(1), atol=tolerance)


def test_a_resumed_job_repeats_no_group_and_evaluation_stands_apart(server, tmp_path):
    record = tmp_path / "groups.jsonl"
    config = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
    config |= {"eval_steps": 1, "per_device_eval_batch_size": 4}
    held_out = datasets.Dataset.from_dict({"prompt": ["first", "third"]})
    for checkpoint in None, str(tmp_path / "checkpoint-1"):
        trainer = job.build(
            tmp_path, world.shaper(server.address, record=record), config, eval_dataset=held_out
        )
        trainer.train(resume_from_checkpoint=checkpoint)
    ids = [
        f"{split}-{step + (split == 'eval')}/{n}"
        for step in range(3)
        for split, count in (("train", 3), ("eval", 2))
        for n in range(count)
    ]
    assert [group.id for group in read_groups(record)] == ids
    assert [each.split for each in read_record(record)] == [id.split("-")[0] for id in ids]
