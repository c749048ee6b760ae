"""Sends raw requests past each limit to a server under a memory cap, and times the refusals.

    python -m tests.faults.limits

Linux only. Each limit is passed twice where it can be: by one, and by as much as a message holds.
"""

import resource

import grpc
import psutil

from casi import limits
from casi.v1 import credit_pb2 as pb
from casi.wire.framing import frame
from harness import workload
from harness.servers import CasiServer

HEADROOM_BYTES = 2**30
FULL = limits.MAX_GROUP_BYTES - 2**10


def rollout(actions=1, candidates=1, *, distinct=True, **fields):
    total = actions * candidates
    keys = "%x\0" * total % tuple(range(total)) if distinct else "k\0" * total
    header = {"advantage": 0, "candidate_counts": [candidates] * actions, **fields}
    return frame(
        pb.Group.ROLLOUTS_FIELD_NUMBER,
        pb.Rollout(packed_keys=keys.encode(), **header).SerializeToString(),
        frame(pb.Rollout.VALUES_FIELD_NUMBER, bytes(8 * total)),
    )


def request(*parts, run="", token="t", **options):
    # With this fusion, scores can be left out.
    header = pb.Group(options=pb.Options(fusion="rrf", **options)).SerializeToString()
    envelope = pb.AssignRequest(run=run, token=token).SerializeToString()
    return envelope + frame(pb.AssignRequest.GROUP_FIELD_NUMBER, header, *parts)


def query(size):
    return frame(pb.Group.QUERY_FIELD_NUMBER, b"q" * size)


def counts(size):
    column = frame(pb.Rollout.CANDIDATE_COUNTS_FIELD_NUMBER, bytes(size))
    return frame(pb.Group.ROLLOUTS_FIELD_NUMBER, column)


def empty_strings(field_number):
    return frame(field_number) * (FULL // 2)


def huge_value():
    body = pb.Rollout(advantage=0, candidate_counts=[1], keys=["k"], values=[1e301])
    return frame(pb.Group.ROLLOUTS_FIELD_NUMBER, body.SerializeToString())


CASES = {
    "message bytes": lambda: request(rollout(), query(limits.MAX_MESSAGE_BYTES)),
    "group bytes": lambda: request(rollout(), query(limits.MAX_GROUP_BYTES + 2**13)),
    "rollouts": lambda: request(rollout() * (limits.MAX_ROLLOUTS + 1)),
    "rollouts, a full message": lambda: request(empty_strings(pb.Group.ROLLOUTS_FIELD_NUMBER)),
    "actions": lambda: request(rollout(limits.MAX_ACTIONS + 1)),
    "actions, a full message": lambda: request(counts(FULL)),
    "an action's candidates": lambda: request(rollout(1, limits.MAX_CANDIDATES + 1)),
    "an action's candidates, claimed": lambda: request(rollout(candidate_counts=[2**32 - 1])),
    "an action's candidates, a full message": lambda: request(
        frame(pb.Group.ROLLOUTS_FIELD_NUMBER, empty_strings(pb.Rollout.KEYS_FIELD_NUMBER))
    ),
    "texts, a full message": lambda: request(empty_strings(pb.Group.TEXTS_FIELD_NUMBER)),
    "a group's candidates": lambda: request(
        rollout(1, limits.MAX_CANDIDATES, distinct=False)
        * (limits.MAX_GROUP_CANDIDATES // limits.MAX_CANDIDATES + 1)
    ),
    "run name": lambda: request(rollout(), run="r" * (limits.MAX_LABEL_LENGTH + 1)),
    "token": lambda: request(rollout(), token="t" * (limits.MAX_LABEL_LENGTH + 1)),
    "magnitude": lambda: request(huge_value()),
    "actions with subset values": lambda: request(
        rollout(limits.MAX_EXACT_ACTIONS + 1), return_subset_values=True
    ),
    "returned subset values": lambda: request(rollout(16) * 65, return_subset_values=True),
    "work": lambda: request(rollout(16, 1024) * 64, backend="pr_rerun", top_k=2**30),
    "table cells": lambda: request(rollout(64, 4096) * 8, top_k=2**30),
    "max_evaluations": lambda: request(rollout(), max_evaluations=2**62),
    "permutations": lambda: request(rollout(), method="permutation", permutations=2**62),
}


def cap_memory(server):
    """Lets the server's heap and stacks grow by the headroom and no more."""
    with open(f"/proc/{server.process.pid}/status") as status:
        kilobytes = next(int(line.split()[1]) for line in status if line.startswith("VmData"))
    cap = 1024 * kilobytes + HEADROOM_BYTES
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))


def refusal(channel, serialised):
    """The server's reason, or None if it did anything but refuse the request as invalid."""
    try:
        error = workload.raw_assign(channel)(serialised, timeout=60).error
    except grpc.RpcError as failure:
        return failure.details() if failure.code() == grpc.StatusCode.RESOURCE_EXHAUSTED else None
    return error.message if error.code == pb.ERROR_CODE_INVALID else None


def cpu_seconds(server):
    times = psutil.Process(server.process.pid).cpu_times()
    return times.user + times.system


def main():
    missed = False
    with CasiServer() as server, workload.channel(server) as channel:
        cap_memory(server)
        for name, build in CASES.items():
            before = cpu_seconds(server)
            reason, seconds = workload.timed(refusal, channel, build())
            cpu = cpu_seconds(server) - before
            missed |= reason is None
            print(f"{name:39}{seconds:5.2f} s ({cpu:.2f} s of CPU)  {reason or 'NOT REFUSED':.80}")
        print(f"still serving: {workload.is_serving(channel)}")
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
