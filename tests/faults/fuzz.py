"""Sends seeded mutations of valid requests. Each must get a finite result or a refusal.

python -m tests.faults.fuzz [--requests 20000] [--seed 0] [--plug-in]
"""

import argparse
import math
import random
from collections import Counter

import grpc
from google.protobuf.message import DecodeError

from casi.options import DECLARATIONS
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_stream_request
from harness import workload
from harness.servers import CasiServer

ACCEPTABLE = {"result", "invalid", "not protobuf"}

_WORDS = [choice for option in DECLARATIONS.values() for choice in option.choices]
_EDGES = {
    float: [0.0, -0.0, -1.0, 5e-324, 1e-300, 1e300, -1e300, 1.7e308, math.inf, math.nan],
    int: [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 17, 64, 65, 2**31 - 1, 2**32 - 1, 2**63 - 1],
    str: ["", "\0", "1", "a\0b", "\n\x1b[2J", "\U0001f600", "{}%s", "x" * 300, *_WORDS],
    bytes: [b"", b"\0", b"\0\0\0", b"\xff\0", b"1\0" * 30, b"1"],
    bool: [False, True],
}
_KINDS = {1: int, 2: int, 3: int, 4: int, 5: float, 7: bool, 8: int}  # by protobuf's C++ type


def valid_request(rng):
    shape = rng.randint(1, 3), rng.choice([0, 1, 2, 3, 5, 18]), rng.randint(0, 6)
    options = {name: rng.choice(o.choices) for name, o in DECLARATIONS.items() if o.choices}
    del options["discount"]  # a user's evaluator refuses it, so it is left to the mutations
    group = workload.group(rng.getrandbits(32), shape, **options)
    if rng.random() < 0.3:
        for action in (action for rollout in group.rollouts for action in rollout.actions):
            action.texts = [f"text {key}" for key in action.keys]
    return pb.AssignRequest.FromString(workload.encoded(group))


def mutate_field(request, rng):
    """Keeps the request valid protobuf, so that it reaches the server's own checks."""
    group = request.group
    message = rng.choice([request, group, group.options, group.options, *group.rollouts[:] * 3])
    field = rng.choice(message.DESCRIPTOR.fields)
    current = getattr(message, field.name)
    if field.message_type or rng.random() < 0.1:
        return message.ClearField(field.name)
    kind = _KINDS.get(field.cpp_type, bytes if field.type == field.TYPE_BYTES else str)
    value = rng.choice(_EDGES[kind])
    if not hasattr(current, "append"):
        setattr(message, field.name, value)
    elif current and rng.random() < 0.8:
        for index in rng.choice([[rng.randrange(len(current))], range(len(current))]):
            current[index] = value
    else:
        current.append(value)


def mutate_bytes(serialised, rng):
    start = rng.randrange(len(serialised) + 1)
    removed = rng.choice([0, 1, 1, 1, 8, len(serialised)])
    inserted = rng.choice([b"", rng.randbytes(removed % 9), serialised[start // 2 : start]])
    return serialised[:start] + inserted + serialised[start + removed :]


def mutant(rng):
    request = valid_request(rng)
    for _ in range(rng.randint(0, 3)):
        try:
            mutate_field(request, rng)
        except ValueError:  # too large for that field's type
            continue
    serialised = request.SerializeToString()
    return mutate_bytes(serialised, rng) if rng.random() < 0.3 else serialised


def verdict(response):
    if response.HasField("error"):
        invalid = response.error.code == pb.ERROR_CODE_INVALID
        return "invalid" if invalid else f"error {response.error.code}: {response.error.message}"
    numbers = [response.result.group_std]
    for each in response.result.rollouts:
        numbers += [each.value, *each.advantages, *each.credits, *each.standard_errors]
    return "result" if all(map(math.isfinite, numbers)) else "a number that is not finite"


def send(channel, serialised, rng):
    """The verdict on one request, sent alone, on a stream, or in a damaged stream message."""
    route = rng.choices(["alone", "streamed", "damaged"], [6, 3, 1])[0]
    try:
        if route == "alone":
            return verdict(workload.raw_assign(channel)(serialised, timeout=60))
        message = encode_stream_request([serialised])
        if route == "damaged":
            message = mutate_bytes(message, rng)
        replies = workload.raw_stream(channel)(iter([message]), timeout=60)
        verdicts = [verdict(each) for reply in replies for each in reply.responses]
    except grpc.RpcError as failure:
        sent = (
            (pb.AssignRequest, serialised)
            if route == "alone"
            else (pb.AssignStreamRequest, message)
        )
        refused = failure.code() == grpc.StatusCode.INVALID_ARGUMENT and not parses(*sent)
        return "not protobuf" if refused else f"{failure.code().name}: {failure.details()}"
    if route == "damaged":  # it may now hold any number of requests
        return min(set(verdicts) - ACCEPTABLE, default="invalid")
    return verdicts[0] if len(verdicts) == 1 else f"{len(verdicts)} responses"


def parses(kind, serialised):
    try:
        kind.FromString(serialised)
    except DecodeError:
        return False
    return True


def fuzz(server, seeds):
    """The number of each verdict, and the first seed that gave it."""
    verdicts, first_seeds = Counter(), {}
    with workload.channel(server) as channel:
        for seed in seeds:
            rng = random.Random(seed)
            outcome = send(channel, mutant(rng), rng)
            verdicts[outcome] += 1
            first_seeds.setdefault(outcome, seed)
    return verdicts, first_seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first request")
    parser.add_argument("--plug-in", action="store_true", help="use a Python evaluator")
    arguments = parser.parse_args()
    flags = workload.evaluator_flags(workload.Gated) if arguments.plug_in else []
    with CasiServer(*flags) as server:
        verdicts, seeds = fuzz(server, range(arguments.seed, arguments.seed + arguments.requests))
    for outcome, count in verdicts.most_common():
        print(f"{count:7,} {outcome:.150} (first at seed {seeds[outcome]})")
    raise SystemExit(not verdicts.keys() <= ACCEPTABLE)


if __name__ == "__main__":
    main()
