"""SkyRL's own trainer, from a generator's output to the advantages that its loss is given."""

import json
import logging
import sys
import typing
from types import SimpleNamespace

import pytest
import typing_extensions

import casi
from casi.trainers import read_record
from tests.trainers.adapters import episodes
from tests.trainers.adapters.episodes import ANSWERS, EPISODES, TOKENIZER

with pytest.MonkeyPatch.context() as patch:
    if sys.version_info < (3, 12):  # all that this part of SkyRL needs of Python 3.12
        patch.setattr(typing, "TypedDict", typing_extensions.TypedDict)
    from skyrl.train.config import SkyRLTrainConfig
    from skyrl.train.dataset import PromptDataset
    from skyrl.train.generators.base import TrajectoryID

    from casi.trainers.skyrl import with_credit


def labels(row):
    return casi.HoldsAnswer(row["reward_spec"]["ground_truth"])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "train.jsonl"
    prompt = [{"role": "user", "content": "What is it?"}]
    rows = [{"prompt": prompt, "reward_spec": {"ground_truth": {"target": [a]}}} for a in ANSWERS]
    path.write_text("\n".join(map(json.dumps, rows)))
    return PromptDataset(str(path), TOKENIZER, 100, num_workers=1)


@pytest.fixture
def config():
    config = SkyRLTrainConfig()
    config.trainer.train_batch_size = config.trainer.policy_mini_batch_size = 2
    config.trainer.enable_ray_gpu_monitor = config.trainer.log_mfu = False
    config.generator.inference_engine.enable_ray_prometheus_stats = False
    config.generator.n_samples_per_prompt = 2
    return config


def generated(step_wise, rewards):
    rows = []
    for number, (question, searches, _, _) in enumerate(EPISODES):
        name, history = TrajectoryID(str(question), number), episodes.prompt(question)
        if not step_wise:
            rows.append((name, history, *episodes.response(searches), rewards[number], True))
            continue
        for written, shown in episodes.turns(searches):
            reward = 0.0 if shown else rewards[number]
            rows.append((name, history, written, [1] * len(written), reward, not shown))
            history = history + written + shown
    names = "trajectory_ids prompt_token_ids response_ids loss_masks rewards is_last_step"
    output = dict(zip(names.split(), map(list, zip(*rows, strict=True)), strict=True))
    return output if step_wise else output | {"is_last_step": None}


def step(config, dataset, shaper, rewards=(1.0, 0.0, 0.0, 1.0), number=1, **credit):
    """The trainer, and each episode's advantages for the tokens that it trains on."""
    trainer = with_credit(shaper, **credit)(config, None, TOKENIZER, dataset, None, None)
    trainer.dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 5)  # so there are rows of padding
    trainer.global_step = number
    output = generated(config.generator.step_wise_trajectories, rewards)
    names = output["trajectory_ids"]
    output, uids = trainer.postprocess_generator_output(output, [n.instance_id for n in names])
    data = trainer.convert_to_training_input(output, uids)
    data["values"] = None
    data = trainer.compute_advantages_and_returns(data)
    assert data.metadata["pad_size"]
    trained = [[] for _ in EPISODES]
    for name, advantages, mask in zip(names, data["advantages"], data["loss_mask"], strict=False):
        trained[name.repetition_id] += advantages[mask == 1].tolist()
    return trainer, trained


@pytest.mark.parametrize("standardised", [False, True])
@pytest.mark.parametrize("step_wise", [False, True])
def test_each_turn_is_shifted_by_what_it_found(client, config, dataset, step_wise, standardised):
    config.generator.step_wise_trajectories = step_wise
    config.trainer.algorithm.grpo_norm_by_std = standardised
    trainer, trained = step(config, dataset, episodes.shaper(client), labels=labels)
    assert trained == [episodes.expected(*each[1:], standardised) for each in EPISODES]
    assert trainer.all_metrics["casi/shaped_rollouts"] == 4


def test_a_resumed_job_records_no_step_twice(client, config, dataset, tmp_path):
    path = tmp_path / "groups.jsonl"
    for number in 1, 2, 3, 2:
        step(config, dataset, episodes.shaper(client, record=path), number=number, labels=labels)
    assert [each.step for each in read_record(path)] == [1, 1, 2, 2]


def test_dropping_equal_rewards_is_logged_once(client, config, dataset, caplog, monkeypatch):
    # SkyRL replaces the root logger's handlers with its own.
    monkeypatch.setattr(logging.getLogger("casi"), "handlers", [caplog.handler])
    config.trainer.algorithm.zero_variance_filter = True
    for _ in range(2):
        _, trained = step(config, dataset, episodes.shaper(client), (1, 0, 1, 1), labels=labels)
    assert caplog.text.count("zero_variance_filter") == 1
    assert trained[2:] == [[], []]
    assert len(set(trained[0])) == 3
