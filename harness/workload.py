"""Seeded groups, evaluators and raw gRPC calls, for the fault tests and their long forms."""

import asyncio
import itertools
import time
from pathlib import Path

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

import casi
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_request, encode_stream_request

STANDARD = (8, 5, 100)
SMALL = (4, 3, 10)

_tokens = map(str, itertools.count())


class Paced:
    """Takes 20 ms a batch, as a remote model might."""

    version = "1"

    async def evaluate(self, pools):
        await asyncio.sleep(0.02)
        return [dict(zip(pool.keys[:5], pool.values, strict=False)) for pool in pools]


class Gated:
    """For a group whose context names a `gate`: makes GATE.asked, then waits for that file."""

    version = "1"

    async def evaluate(self, pools):
        for gate in {pool.context["gate"] for pool in pools if "gate" in pool.context}:
            with Path(f"{gate}.asked").open("a") as asked:
                asked.write("batch\n")
            while not Path(gate).exists():
                await asyncio.sleep(0.01)
        return [{key: len(key) / rank for rank, key in enumerate(p.keys, 1)} for p in pools]


class Counting:
    """Sums a pool's values, and writes its query as a line of `log`."""

    version = "1"

    def __init__(self, log):
        self.log = Path(log)

    def evaluate(self, pools):
        with self.log.open("a") as log:
            log.write("".join(f"{pool.query}\n" for pool in pools))
        return [float(pool.values.sum()) for pool in pools]


def evaluator_flags(evaluator):
    return ["--evaluator", f"{__file__}:{evaluator.__name__}"]


def group(seed, shape=SMALL, *, context=None, **options):
    rollouts, actions, depth = shape
    rng = np.random.default_rng(seed)
    scores, values = rng.random((2, 3 * depth))

    def action():
        rows = rng.permutation(3 * depth)[:depth]
        return casi.Action("query", rows, scores[rows], values[rows])

    return casi.Group(
        [casi.Rollout([action() for _ in range(actions)], rng.normal()) for _ in range(rollouts)],
        id=str(seed),
        context=context or {},
        options=casi.Options(**{"backend": "pr_rerun", **options}),
    )


def numbers(result):
    """Everything in a result that no fault may change, to the last bit."""
    return (
        result.id,
        result.group_std,
        [(r.advantages.tobytes(), r.credits.tobytes(), r.value) for r in result.rollouts],
    )


def encoded(group):
    """A serialised request with no token."""
    return encode_request(group, token="", run="default")


def message(requests):
    """A serialised stream message, with a new token for each of these serialised requests."""
    return encode_stream_request(
        pb.AssignRequest(token=next(_tokens)).SerializeToString() + each for each in requests
    )


def channel(server):
    """A connection of its own, with none of the client's checks or limits."""
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(server.address, options)


def raw_assign(channel):
    return channel.unary_unary(
        "/casi.v1.CreditService/Assign", response_deserializer=pb.AssignResponse.FromString
    )


def raw_stream(channel):
    return channel.stream_stream(
        "/casi.v1.CreditService/AssignStream",
        response_deserializer=pb.AssignStreamResponse.FromString,
    )


def is_serving(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def timed(call, *arguments):
    """The call's value and its seconds."""
    start = time.monotonic()
    return call(*arguments), time.monotonic() - start


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 1e6
