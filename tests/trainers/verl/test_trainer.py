import numpy as np
import pytest
import transfer_queue as tq
from verl.trainer.ppo.metric_utils import process_validation_metrics
from verl.trainer.ppo.v1 import PPOTrainerSync

import casi
from casi.files import read_groups
from casi.trainers.verl import reward
from casi.trainers.verl.trainer import with_credit
from harness.servers import free_port
from tests.trainers import world
from tests.trainers.verl import job


@pytest.fixture
def step(queue, server, tmp_path):
    """Builds a trainer whose shaper has the given arguments, and samples its batch."""
    batches = []

    def build(arguments=f"{server.address!r}", *overrides, compute_score=None):
        path = tmp_path / "credit.py"
        path.write_text(
            f"import casi\nfrom tests.trainers import world\nshaper = world.shaper({arguments})"
        )
        trainer = with_credit(PPOTrainerSync)(job.configuration(f"+casi.path={path}", *overrides))
        scoring = compute_score or job.score(world.shaper(server.address))
        batches.append(job.sampled_batch(trainer, scoring))
        return trainer, batches[-1]

    yield build
    for batch in batches:
        tq.kv_clear(batch.keys, batch.partition_id)


def plain_advantages(trainer, batch):
    return job.column(PPOTrainerSync._compute_advantage(trainer, batch, {}), "advantages")


def expected(client):
    rows = {}
    for uid, rollouts in job.GROUPS.items():
        actions = [[action for row in rollout for action in row] for rollout in rollouts]
        rewards = np.array([world.value(each) for each in actions])
        plain = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
        for session, shifts in enumerate(world.shifts(client, actions, in_turns=True)):
            for index, row in enumerate(rollouts[session]):
                _, owners, mask = job.row(row)
                own, shifts = np.split(shifts, [len(row)])
                rows[f"{uid}_{session}_{index}"] = (
                    plain[session] + np.append(own, 0)[owners]
                ) * mask
    return rows


def test_reordered_padded_and_split_rollouts_get_their_actions_advantages(step, server, tmp_path):
    record = tmp_path / "groups.jsonl"
    trainer, batch = step(f"{server.address!r}, record={str(record)!r}")
    real = [key for key in batch.keys if not key.startswith("pad")]
    assert (len(real), len(batch.keys)) == (10, 16)
    assert real != sorted(real)
    metrics = {}
    shaped = trainer._compute_advantage(batch, metrics)
    assert shaped.keys == batch.keys
    advantages, wanted = job.column(shaped, "advantages"), expected(trainer.shaper.client)
    for key in batch.keys:
        np.testing.assert_allclose(advantages[key], wanted.get(key, [0]), atol=1e-5, err_msg=key)
    assert (metrics["casi/groups"], metrics["casi/rollouts"]) == (2, 7)
    assert (metrics["casi/shaped_rollouts"], metrics["casi/reward_mismatches"]) == (6, 0)
    groups = [(group.id, group.query, len(group.rollouts)) for group in read_groups(record)]
    assert groups == [("train-1/q1", "q1", 4), ("train-1/q2", "q2", 3)]


def test_beta_zero_gives_verls_own_advantages_and_batch(step, server):
    trainer, batch = step(f"{server.address!r}, options=casi.Options(beta=0)")
    own = PPOTrainerSync._compute_advantage(trainer, batch, {})
    plain = job.column(own, "advantages")
    shaped = trainer._compute_advantage(batch, {})
    assert job.column(shaped, "advantages") == plain
    assert (shaped.tags, set(shaped.fields)) == (own.tags, set(own.fields))


def test_a_token_that_rollout_correction_rejects_is_zero_but_still_read(step, server):
    correction = "algorithm.rollout_correction"
    rejection = f"{correction}.rollout_rs=token_k1", f"{correction}.rollout_rs_threshold='0.5_2.0'"
    trainer, batch = step(f"{server.address!r}", *rejection)
    old = job.column(batch, "old_log_probs")
    rejected = int(np.argmax(job.row(job.GROUPS["q1"][0][0])[1] == 0)) - 1  # in the first tag
    old["q1_0_0"][rejected] = -9.0
    job.put_column(batch, "old_log_probs", old)
    advantages = job.column(trainer._compute_advantage(batch, {}), "advantages")["q1_0_0"]
    wanted = expected(trainer.shaper.client)["q1_0_0"]
    wanted[rejected] = 0
    np.testing.assert_allclose(advantages, wanted, atol=1e-5)


def test_without_standardising_smaller_rewards_give_advantages_as_much_smaller(step, server):
    def advantages(scale):
        def compute_score(**arguments):
            extras = job.score(world.shaper(server.address))(**arguments)
            return extras | {"score": scale * extras["score"]}

        unscaled = "algorithm.norm_adv_by_std_in_grpo=False"
        trainer, batch = step(f"{server.address!r}", unscaled, compute_score=compute_score)
        rows = job.column(trainer._compute_advantage(batch, {}), "advantages")
        assert len(set(rows["q1_0_0"])) > 2
        tq.kv_clear(batch.keys, batch.partition_id)
        return np.concatenate([rows[key] for key in sorted(rows) if not key.startswith("pad")])

    np.testing.assert_allclose(advantages(0.01), 0.01 * advantages(1), atol=1e-7)


def test_an_outage_raises(step):
    trainer, batch = step(f"'127.0.0.1:{free_port()}', timeout=0.2")
    with pytest.raises(casi.UnavailableError):
        trainer._compute_advantage(batch, {})


def test_falling_back_is_counted(step):
    trainer, batch = step(f"'127.0.0.1:{free_port()}', 0.2, fall_back_on=casi.UnavailableError")
    plain, metrics = plain_advantages(trainer, batch), {}
    assert job.column(trainer._compute_advantage(batch, metrics), "advantages") == plain
    assert (metrics["casi/fallback_groups"], metrics["casi/shaped_rollouts"]) == (2, 0)


def test_a_reward_function_that_sends_no_snapshot_is_refused(step):
    trainer, batch = step(compute_score=lambda **_: 1.0)
    with pytest.raises(casi.InvalidInputError, match="row 'q1_0_0' has no snapshot"):
        trainer._compute_advantage(batch, {})


def test_the_snapshot_passes_through_validation_metrics():
    extras = {name: [value] for name, value in reward(2.0, [world.search("red")]).items()}
    metrics = process_validation_metrics(["world"], ["q"], extras)["world"]
    assert dict(metrics["score"]) == {"mean@1": 2.0}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], r"\+casi.path=FILE"),
        (["+casi.path=a.py", "+casi.beta=0"], "the only other settings"),
        (
            ["+casi.path=pkg://json", "+casi.name=loads"],
            "is a function, not a casi.trainers.Shaper",
        ),
        (["+casi.path=a.py", "trainer.use_v1=False"], "V1 trainer"),
        (["+casi.path=a.py", "algorithm.adv_estimator=gae"], "adv_estimator=grpo, not gae"),
        (["+casi.path=a.py", "actor_rollout_ref.actor.policy_loss.loss_mode=geo_mean"], "erases"),
    ],
)
def test_settings_that_would_lose_the_credit_are_refused(overrides, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        with_credit(PPOTrainerSync)(job.configuration(*overrides))


def test_dropping_groups_with_equal_rewards_is_logged_once(server, tmp_path, caplog):
    path = tmp_path / "credit.py"
    path.write_text(f"from tests.trainers import world\nshaper = world.shaper({server.address!r})")
    filtering = "algorithm.filter_groups.enable=True", "algorithm.filter_groups.metric=reward"
    for overrides in (), filtering, filtering:
        with_credit(PPOTrainerSync)(job.configuration(f"+casi.path={path}", *overrides))
        assert caplog.text.count("dropped before casi sees them") == bool(overrides)
