"""A call that ends at any moment gives back all the room that it took."""

import asyncio
from contextlib import aclosing

from casi.v1 import credit_pb2 as pb
from casi_server.evaluators.builtin import BuiltInEvaluator
from casi_server.offload import Offload
from casi_server.rpc.admission import Admission
from casi_server.rpc.stream import Stream
from casi_server.service import Service
from casi_server.settings import read_settings
from tests.server.store.harness import eventually, replica

ROLLOUT = pb.Rollout(advantage=0, candidate_counts=[1], keys=["a"], rank_scores=[1], values=[1])
REQUESTS = [
    pb.AssignRequest(token="served", group=pb.Group(rollouts=[ROLLOUT])),
    pb.AssignRequest(token="refused"),
]


async def open_messages():
    yield pb.AssignStreamRequest(requests=REQUESTS).SerializeToString()
    await asyncio.Future()


async def drain(stream):
    async with aclosing(stream.replies(open_messages(), asyncio.Future())) as replies:
        async for _ in replies:
            await asyncio.sleep(0)


async def test_a_call_cancelled_at_any_step_gives_back_its_room():
    async with replica(None) as storage:
        offload = Offload()
        evaluators = {"builtin": BuiltInEvaluator(storage.budgets, offload)}
        service = Service(read_settings([]).defaults, evaluators, storage, offload)
        admission = Admission(["builtin"], 100, 2**20)
        capacity, sender = admission.capacity(""), admission.sender("one")
        for steps in range(25):
            call = asyncio.create_task(drain(Stream(service, admission, "one")))
            for _ in range(steps):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            await eventually(lambda: not capacity.groups.used)
            used = [capacity.size.used, sender.share.groups.used, sender.share.size.used]
            assert used == [0, 0, 0], steps
