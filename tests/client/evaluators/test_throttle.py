import contextlib
import threading

import pytest

from casi.evaluators import TryLater, throttle
from casi.evaluators.throttle import Throttle


def refuse(gate):
    with pytest.raises(TryLater), gate.turn(gate.refusals):
        raise TryLater


def test_refusals_narrow_it_and_an_answer_widens_it():
    gate, entered = Throttle(4, None), threading.Semaphore(0)
    refuse(gate)
    refuse(gate)
    both = threading.Barrier(2, timeout=30)

    def request():
        with gate.turn(gate.refusals):
            entered.release()
            both.wait()

    waiting = [threading.Thread(target=request) for _ in range(2)]
    with gate.turn(gate.refusals):
        for thread in waiting:
            thread.start()
        assert not entered.acquire(timeout=0.1)
    for thread in waiting:
        thread.join()
    assert not both.broken


def test_a_batch_that_began_before_a_refusal_sends_nothing_more():
    gate = Throttle(4, None)
    before = gate.refusals
    refuse(gate)
    with pytest.raises(TryLater), gate.turn(before):
        pytest.fail("it was sent")


def test_requests_are_spaced_and_long_waits_are_left_to_the_server(monkeypatch):
    holds = []
    clock = type("Clock", (), {"monotonic": lambda: 100.0, "sleep": holds.append})
    monkeypatch.setattr(throttle, "time", clock)
    gate = Throttle(16, 2)
    for _ in range(5):
        with contextlib.suppress(TryLater), gate.turn(0):
            pass
    assert holds == [0, 0.5, 1]
