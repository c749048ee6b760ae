import pytest

import casi
from casi_server import metrics
from harness.servers import CasiServer


def rollout(*values, reward=None):
    actions = [casi.Action("", [f"d{i}"], [i], [value]) for i, value in enumerate(values)]
    return casi.Rollout(actions, 0.5, reward=reward)


def test_metrics_count_what_happened():
    spread = casi.Group([rollout(9, 0, 0, reward=9), rollout(1, 1, 1, reward=2)])
    flat = casi.Group([rollout(2, 2)])
    run = 'a "run" \\n {x}'
    with (
        CasiServer("--backend", "pr_rerun") as server,
        casi.Client(server.address, run=run) as client,
    ):
        for group in (spread, flat, spread):
            client.assign(group)
        with pytest.raises(casi.InvalidInputError):
            client.assign(casi.Group([]))

        game = {"backend": "pr_rerun", "evaluator": "builtin", "run": run}
        assert server.metric("casi_evaluator_calls_total", **game) == 7 + 7 + 3
        assert server.metric("casi_calls_saved_total", **game) == 7 + 7
        assert server.metric("casi_groups_total", status="ok") == 3
        assert server.metric("casi_groups_total", status="invalid") == 1
        assert server.metric("casi_groups_without_spread_total", run=run) == 1
        assert server.metric("casi_reward_mismatches_total", run=run) == 2
        assert server.metric("casi_offsets_total", run=run) == 6 + 2 + 6
        assert server.metric("casi_offsets_at_bound_total", run=run) == 2
        assert server.metric("casi_cache_lookups_total", outcome="hit") == 2
        assert server.metric("casi_cache_lookups_total", outcome="miss") == 3
        for kind in metrics.PROJECTION_KINDS:
            assert server.metric("casi_projection_error_bucket", kind=kind, le="1e-12") == 3
        assert server.metric("casi_efficiency_error_bucket", le="1e-12") == 3
        assert server.metric("casi_stage_seconds_count", stage="evaluate") == 2
        assert server.metric("casi_groups_in_flight") == server.metric("casi_bytes_in_flight") == 0


def test_run_labels_are_bounded(monkeypatch):
    monkeypatch.setattr(metrics, "_labelled_runs", set())
    labels = {metrics.run_label(f"run-{n}") for n in range(2 * metrics.MAX_RUN_LABELS)}
    assert len(labels) == metrics.MAX_RUN_LABELS + 1
    assert metrics.run_label("run-0") == "run-0"


def test_shifts_between_rollouts_and_rewards_of_their_own_are_no_fault():
    rollouts = [rollout(9, 0, 0, reward=1), rollout(1, 1, reward=0), rollout(0, reward=0)]
    for each in rollouts:
        for turn, action in enumerate(each.actions):
            action.turn = turn
    with CasiServer("--backend", "pr_rerun") as server, casi.Client(server.address) as client:
        assert client.assign(casi.Group(rollouts)).rollouts[0].advantages.mean() > 0.5
        for kind in metrics.PROJECTION_KINDS:
            assert server.metric("casi_projection_error_bucket", kind=kind, le="1e-12") == 1
        assert server.metric("casi_efficiency_error_bucket", le="1e-12") == 1
        assert server.metric("casi_groups_total", status="ok") == 1
        assert server.metric("casi_reward_mismatches_total") == 2
        assert server.metric("casi_calls_saved_total") == 0
