"""Shutdown, and callers that would hold up others."""

import asyncio
import queue
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import casi
from casi.v1 import credit_pb2 as pb
from harness import workload
from harness.servers import CasiServer, wait_until

GATED = workload.evaluator_flags(workload.Gated)


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def held_at(gate, shape=workload.SMALL):
    return workload.group(1, shape, context={"gate": str(gate)})


def batches_asked(gate):
    asked = gate.with_suffix(".asked")
    return len(asked.read_text().splitlines()) if asked.exists() else 0


def test_sigterm_fails_readiness_finishes_what_was_accepted_and_closes_idle_streams(gate):
    with (
        ThreadPoolExecutor() as pool,
        CasiServer(*GATED, "--grace", 600) as server,
        casi.Client(server.address, timeout=30) as busy,
        casi.Client(server.address) as idle,
        workload.channel(server) as probe,
    ):
        idle.assign(workload.group(0))
        accepted = pool.submit(busy.assign, held_at(gate))
        wait_until(lambda: batches_asked(gate))
        assert workload.is_serving(probe)
        server.process.terminate()
        wait_until(lambda: not is_ready(probe))
        gate.touch()
        assert accepted.result().id == "1"
        assert server.process.wait(30) == 0


def is_ready(channel):
    try:
        return workload.is_serving(channel)
    except grpc.RpcError:
        return False


def test_a_group_that_outlasts_the_grace_is_served_after_the_restart(gate):
    with (
        ThreadPoolExecutor() as pool,
        CasiServer(*GATED, "--grace", 0.2) as server,
        casi.Client(server.address, timeout=60) as client,
    ):
        waiting = pool.submit(client.assign, held_at(gate))
        wait_until(lambda: batches_asked(gate))
        server.stop(signal.SIGTERM)
        gate.touch()
        server.start()
        assert waiting.result().id == "1"


async def test_a_cancelled_group_stops_spending_calls(gate):
    with CasiServer(*GATED, "--batch-size", 1, "--evaluator-concurrency", 2) as server:
        client = casi.AsyncClient(server.address)
        waiting = asyncio.create_task(client.assign(held_at(gate, (4, 6, 10))))
        await asyncio.to_thread(wait_until, lambda: batches_asked(gate))
        waiting.cancel()
        await asyncio.wait([waiting])
        wait_until(lambda: server.metric("casi_groups_in_flight") == 0)
        gate.touch()
        await client.assign(workload.group(2))  # would queue behind the cancelled group's pools
        await client.close()
    assert 1 <= batches_asked(gate) <= 3  # two at work and one handed over, of about 250


def test_other_clients_cancel_one_group_of_a_call_by_its_token(gate):
    sent = [pb.AssignRequest.FromString(workload.encoded(held_at(gate))) for _ in range(2)]
    sent[0].token, sent[1].token, sent[1].group.query = "dropped", "kept", "another"
    messages = queue.SimpleQueue()
    with CasiServer(*GATED) as server, workload.channel(server) as channel:
        replies = workload.raw_stream(channel)(iter(messages.get, None), timeout=60)
        messages.put(pb.AssignStreamRequest(requests=sent).SerializeToString())
        messages.put(pb.AssignStreamRequest(cancelled_tokens=["dropped"]).SerializeToString())
        messages.put(None)
        wait_until(lambda: server.metric("casi_groups_total", status="cancelled") == 1)
        gate.touch()
        assert [each.token for reply in replies for each in reply.responses] == ["kept"]


def test_calls_that_are_cancelled_at_any_moment_give_back_their_room(server):
    message = workload.message([workload.encoded(workload.group(0)), b""] * 8)
    with workload.channel(server) as channel:
        for step in range(100):
            call = workload.raw_stream(channel)(iter([message] * 3))
            time.sleep(step / 10_000)
            call.cancel()
    wait_until(lambda: server.metric("casi_groups_in_flight") == 0)
    assert server.metric("casi_bytes_in_flight") == 0


@pytest.mark.parametrize("kept", [0, 1])
async def test_groups_cancelled_behind_a_full_server_stop_spending_too(gate, kept):
    with CasiServer(*GATED, "--max-groups-in-flight", 8, "--evaluator-concurrency", 1) as server:
        async with casi.AsyncClient(server.address, timeout=60) as client:
            sent = [workload.group(seed, context={"gate": str(gate)}) for seed in range(100)]
            tasks = [asyncio.create_task(client.assign(each)) for each in sent]
            await asyncio.to_thread(wait_until, lambda: batches_asked(gate))
            survivors = tasks[10 : 10 + kept]
            for task in set(tasks) - set(survivors):
                task.cancel()
            await asyncio.to_thread(
                wait_until, lambda: server.metric("casi_groups_in_flight") == kept
            )
            gate.touch()
            await asyncio.gather(*survivors, client.assign(workload.group(100)))
        assert server.metric("casi_groups_total", status="ok") == kept + 1
        assert server.metric("casi_evaluator_calls_total") <= 28 * (kept + 5)  # of 2,800


async def test_a_stuck_evaluator_holds_up_no_other_on_the_same_client(gate):
    async def drain(results):
        return [each.id async for each in results]

    def groups(evaluator):
        context = {"gate": str(gate)}
        return [workload.group(seed, context=context, evaluator=evaluator) for seed in range(100)]

    evaluators = [f"stuck={GATED[1]}", f"paced={workload.evaluator_flags(workload.Paced)[1]}"]
    flags = [part for each in evaluators for part in ("--evaluator", each)]
    with CasiServer(*flags, "--default-evaluator=paced", "--max-groups-in-flight", 64) as server:
        async with casi.AsyncClient(server.address, timeout=60) as client:
            stuck = asyncio.gather(
                drain(client.stream(groups("stuck"))), *map(client.assign, groups("stuck"))
            )
            await asyncio.to_thread(
                wait_until, lambda: server.metric("casi_groups_in_flight") == 32
            )
            assert len(await drain(client.stream(groups("paced")))) == 100
            await asyncio.gather(*map(client.assign, groups("paced")))
            assert not stuck.done()
            gate.touch()
            assert len((await stuck)[0]) == 100


def test_a_small_step_reaches_every_replica_of_a_users_evaluator(gate):
    step = [workload.group(seed, context={"gate": str(gate)}) for seed in range(32)]
    with (
        ThreadPoolExecutor() as pool,
        CasiServer(*GATED) as one,
        CasiServer(*GATED) as two,
        casi.Client([one.address, two.address], timeout=60) as client,
    ):
        wait_until(
            lambda: (
                client.assign(workload.group(0))
                and all(each.metric("casi_groups_total") for each in (one, two))
            )
        )
        results = pool.submit(list, client.stream(step))

        def shares():
            return [each.metric("casi_groups_in_flight") for each in (one, two)]

        wait_until(lambda: sum(shares()) == 32)
        smallest = min(shares())
        gate.touch()
        assert len(results.result()) == 32
    assert smallest >= 8


def test_a_reader_that_stalls_is_stopped_and_others_are_served():
    big_answer = workload.encoded(workload.group(0, (8, 12, 1), return_subset_values=True))

    def endless():
        while True:
            yield workload.message([big_answer])

    with (
        CasiServer("--max-groups-in-flight", 64) as server,
        workload.channel(server) as channel,
        casi.Client(server.address, timeout=30) as client,
    ):
        unread = workload.raw_stream(channel)(endless())

        def has_stopped_serving_it():
            before = server.metric("casi_groups_total")
            time.sleep(0.5)
            return 0 < before == server.metric("casi_groups_total")

        wait_until(has_stopped_serving_it)
        assert len(list(client.stream(map(workload.group, range(300))))) == 300
        assert workload.megabytes(server.process) < 400
        unread.cancel()


def test_small_groups_are_served_while_a_huge_one_is_computed():
    with (
        ThreadPoolExecutor() as pool,
        CasiServer() as server,
        casi.Client(server.address) as client,
    ):
        client.assign(workload.group(0))
        huge = pool.submit(client.assign, workload.group(1, (8, 16, 40), fusion="rrf"))
        served_meanwhile = 0
        while not huge.done() and served_meanwhile < 20:
            client.assign(workload.group(0))
            served_meanwhile += 1
        assert served_meanwhile == 20


def test_streams_outlive_the_maximum_connection_age():
    with (
        CasiServer("--max-connection-age", 1) as server,
        casi.Client(server.address, timeout=30) as client,
    ):
        for seed in range(25):
            assert client.assign(workload.group(seed)).id == str(seed)
            time.sleep(0.1)
