"""The cookbook's own synchronous loop, with scripted rollouts and a stand-in for the service."""

from dataclasses import dataclass
from unittest.mock import AsyncMock, MagicMock

import pytest
import tinker
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.rl import train
from tinker_cookbook.rl.types import (
    PARSE_ERROR_MASKED_METRIC_KEY,
    RolloutLoop,
    Trajectory,
    TrajectoryGroup,
    Transition,
)

import casi
from casi.trainers.tinker import with_credit
from tests.trainers.adapters import episodes
from tests.trainers.adapters.episodes import ANSWERS, EPISODES, TOKENIZER

EXPECTED = [episodes.expected(*each[1:], standardised=False) for each in EPISODES]


def trajectory(question, searches, rewrites_history=False, malformed_answer=False):
    history, transitions = episodes.prompt(question), []
    for written, shown in episodes.turns(searches):
        action = TokensWithLogprobs(written, [-1.0] * len(written))
        metrics = {PARSE_ERROR_MASKED_METRIC_KEY: float(malformed_answer and not shown)}
        observation = tinker.ModelInput.from_ints(history)
        transitions.append(Transition(observation, action, 0.0, not shown, metrics))
        history = (episodes.encode(" ") if rewrites_history else []) + history + written + shown
    return Trajectory(transitions, tinker.ModelInput.from_ints(history))


@dataclass
class Scripted(RolloutLoop):
    answer: str
    trajectories: list
    rewards: list

    async def run(self, policy):
        return TrajectoryGroup(self.trajectories, self.rewards, [{} for _ in self.rewards])


def loops(**style):
    return [
        Scripted(
            answer,
            [trajectory(question, each[1], **style) for each in EPISODES if each[0] == question],
            [each[2] for each in EPISODES if each[0] == question],
        )
        for question, answer in enumerate(ANSWERS)
    ]


@pytest.fixture
def run(client, tmp_path, monkeypatch):
    """Runs one step. Gives the advantages of each datum's trained tokens, and what is logged."""

    async def run(loops, **settings):
        config = train.Config(
            learning_rate=0.0,
            dataset_builder=MagicMock(),
            model_name="tiny",
            recipe_name="test",
            max_tokens=8,
            log_path=str(tmp_path),
            **settings,
        )
        sent, logger = AsyncMock(return_value=([], None)), MagicMock(store=None)
        monkeypatch.setattr(train, "_train_step_and_publish", sent)
        for name in "save_checkpoint", "compute_full_batch_metrics":
            published = AsyncMock(return_value=(MagicMock(), {}))
            monkeypatch.setattr(train, f"{name}_and_get_sampling_client", published)
        dataset, prepare = MagicMock(get_batch=lambda _: loops), train.prepare_minibatch
        labels = lambda loop: casi.HoldsAnswer(loop.answer)  # noqa: E731
        with with_credit(config, episodes.shaper(client), labels=labels):
            await train.do_sync_training(
                *(0, 1, 1, config, None, None, [], dataset, logger, TOKENIZER),
                checkpoint_mgr=MagicMock(maybe_save_rolling_async=AsyncMock()),
            )
        assert train.prepare_minibatch is prepare
        inputs = [datum.loss_fn_inputs for datum in sent.call_args.args[0]]
        tensors = [(each["advantages"].to_torch(), each["mask"].to_torch()) for each in inputs]
        assert not any(advantages[mask == 0].any() for advantages, mask in tensors)
        logged = logger.log_metrics.call_args.args[0]
        return [advantages[mask == 1].tolist() for advantages, mask in tensors], logged

    return run


async def test_each_turn_is_shifted_by_what_it_found(run):
    trained, logged = await run(loops())
    assert trained == EXPECTED
    assert logged["casi/shaped_rollouts"] == 4


async def test_a_trajectory_of_several_datums_is_one_episode(run):
    trained, _ = await run(loops(rewrites_history=True))
    assert [trained[n] + trained[n + 1] + trained[n + 2] for n in range(0, 12, 3)] == EXPECTED


async def test_a_masked_turn_is_no_tool_output(run):
    given = loops(malformed_answer=True)
    for loop in given:
        loop.answer = "answer spice"  # only the policy wrote it
    trained, logged = await run(given)
    assert [len(set(row)) for row in trained] == [1] * 4
    assert logged["casi/shaped_rollouts"] == 0


async def test_labels_stay_with_their_groups_when_one_is_dropped(run, caplog):
    given = loops()
    given.insert(0, Scripted("tea", given[0].trajectories, [1.0, 1.0]))
    trained, _ = await run(given, remove_constant_reward_groups=True)
    assert trained == EXPECTED
    assert caplog.text.count("With remove_constant_reward_groups") == 1
