import logging

import numpy as np
import pytest

import casi
from casi.tokens import Completion, tagged
from casi.trainers import Shaper
from harness.servers import CasiServer, RedisServer


@pytest.fixture(scope="module")
def metered():
    with RedisServer() as redis, CasiServer("--redis-url", redis.url) as server:
        yield server


def step(shaper, key):
    rollout = casi.Rollout([casi.Action("q", [key], [1], [1])], 0.5)
    return shaper.shape([casi.Group([rollout])], [Completion(["q"], np.array([0]))])


def shaper(server, run, **settings):
    client = casi.Client(server.address, run=run)
    client.set_budget(0)
    return Shaper(client, tagged("search"), **settings)


def test_a_step_goes_on_once_its_budget_is_raised(metered, monkeypatch):
    waiting = shaper(metered, "raised", wait_for_budget=600)
    logger = logging.getLogger("casi.trainers.budget")
    monkeypatch.setattr(logger, "warning", lambda *_: waiting.client.set_budget(1))
    assert step(waiting, "a").rollouts[0].value == 1


def test_when_the_time_is_up_it_raises_or_falls_back_and_waits_no_more(metered, caplog):
    with pytest.raises(casi.BudgetError):
        step(shaper(metered, "strict", wait_for_budget=0.1), "b")
    lenient = shaper(metered, "lenient", wait_for_budget=0.1, fall_back_on=casi.BudgetError)
    assert [step(lenient, "b").rollouts for _ in range(2)] == [[0.5], [0.5]]
    assert caplog.text.count("Waiting up to 0.1 s for `casi budget add lenient N`") == 1
