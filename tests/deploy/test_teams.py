"""Teams on a real nginx, Redis and Prometheus."""

from harness.teams import shared_run


def test_teams_lose_nothing_to_a_rotation_are_kept_apart_and_are_billed_exactly():
    run = shared_run(300)
    assert run.served == run.sent >= 300
    assert [attempt for attempt, refused in run.refused.items() if not refused] == []
    assert run.panel == run.counted
    assert {("search/exp", "ranker"), ("ads/exp", "auction")} <= run.panel.keys()
