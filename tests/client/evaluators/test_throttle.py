import threading
import time

import pytest

from casi.evaluators import TryLater
from casi.evaluators.throttle import Throttle


def refuse(gate):
    with pytest.raises(TryLater), gate.turn(gate.refusals, 0):
        raise TryLater


def test_refusals_narrow_it_and_an_answer_widens_it():
    gate, entered = Throttle(4, None), threading.Semaphore(0)
    refuse(gate)
    refuse(gate)
    both = threading.Barrier(2, timeout=30)

    def request():
        with gate.turn(gate.refusals, 0):
            entered.release()
            both.wait()

    waiting = [threading.Thread(target=request) for _ in range(2)]
    with gate.turn(gate.refusals, 0):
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
    with pytest.raises(TryLater), gate.turn(before, 0):
        pytest.fail("it was sent")


def test_requests_are_spaced():
    gate, begun = Throttle(16, 20), time.monotonic()
    for _ in range(4):
        with gate.turn(0, time.monotonic()):
            pass
    assert time.monotonic() - begun >= 3 / 20


def test_a_long_wait_is_left_to_the_server():
    gate = Throttle(16, 0.01)
    with gate.turn(0, time.monotonic()):
        pass
    with pytest.raises(TryLater) as refusal, gate.turn(0, time.monotonic()):
        pass
    assert 50 < refusal.value.retry_after <= 100
