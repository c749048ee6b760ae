import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from casi_server.evaluators.calls import Repeats
from casi_server.evaluators.fair_queue import FairQueue
from casi_server.offload import in_background


def order_of(*groups):
    """Each group is its name, whose first letter is its stream, and its number of calls."""
    queue, order = FairQueue(), []
    for name, calls in groups:
        queue.add(SimpleNamespace(name=name, stream=name[0], queued=[0] * calls, is_waiting=True))
    while first := queue.first():
        queue.advance(len(first.queued))
        first.is_waiting = False
        order.append(first.name)
    return order


def test_a_streams_groups_end_in_order_and_streams_take_turns():
    groups = [(f"{stream}{i}", 8) for stream in "ab" for i in range(3)]
    assert order_of(*groups) == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_a_stream_of_small_groups_does_not_starve_a_large_one():
    assert order_of(("large", 42), *((f"small {i}", 4) for i in range(40))).index("large") == 10


@pytest.mark.parametrize(
    ("of_scorer", "rows", "median"),
    [
        (False, [[3, 1, 0, 3], [100, 1, 100, 0], [1, 1, 0, 1], [5, 1, 5, 0]], [4, 1, 2.5, 1.5]),
        (False, [[1, 0, 0], [3, 1, 3]], [2, 0, 0]),
        (True, [[1, 30], [2, 10], [3, 20]], [2, 20]),
    ],
    ids=["the middle two", "totals and gains leave no gains", "a scorer's numbers take their own"],
)
def test_medians(of_scorer, rows, median):
    repeats = Repeats(len(rows), of_scorer=of_scorer)
    added = []
    for row in rows:
        repeats.add(np.array([7]), np.array([row], float))
        added.append(repeats.take())
    assert [places.tolist() for places, _ in added] == [[]] * (len(rows) - 1) + [[7]]
    assert added[-1][1].tolist() == [median]


async def test_a_background_loop_that_fails_ends_the_server_with_its_error():
    async def broken():
        raise ZeroDivisionError

    async def serve():
        async with in_background(broken()):
            await asyncio.sleep(30)

    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(asyncio.create_task(serve()), 20)
