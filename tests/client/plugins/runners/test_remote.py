import asyncio
import signal
from contextlib import asynccontextmanager

import grpc
import numpy as np
import pytest
import trustme

from casi import CasiError, UnavailableError
from casi.plugins.calls import CandidateTable, PoolCalls
from casi.plugins.runners import remote
from casi.plugins.runners.base import BatchFailure
from casi.v1 import evaluator_pb2 as pb
from casi.v1 import evaluator_pb2_grpc as pb_grpc
from tests.client.plugins.runners.harness import (
    PLUGINS,
    Served,
    ask,
    batches,
    opened,
    random_pools,
    spelled_out,
    totals,
    until,
    waits,
)


class Foreign(pb_grpc.EvaluatorServiceServicer):
    """Written from the proto alone, as in another language. `reply` answers one pool."""

    def __init__(self):
        self.declaration = pb.Declaration(name="foreign", version="1")
        self.reply = lambda query: [pb.Answer(total=1)]
        self.status = None
        self.received, self.requests = [], []
        self.awake = asyncio.Event()
        self.awake.set()

    async def Identify(self, request, context):
        await self.awake.wait()
        return pb.IdentifyResponse(declaration=self.declaration)

    async def Evaluate(self, request, context):
        await self.awake.wait()
        self.received.append(request.ByteSize())
        if self.status:
            await context.abort(*self.status)
        self.requests.append(request)
        queries = [each.candidates.query for each in request.rollouts for _ in each.sizes]
        answers = [answer for query in queries for answer in self.reply(query)]
        return pb.EvaluateResponse(declaration=self.declaration, answers=answers)

    async def Score(self, request, context):
        keys = [key for each in request.rollouts for key in each.keys]
        return pb.ScoreResponse(declaration=self.declaration, answers=map(self.reply, keys))


@asynccontextmanager
async def foreign(options=(), **flags):
    server, servicer = grpc.aio.server(options=options), Foreign()
    servicer.declaration.provides_value = flags.get("kind") == "scorer"
    pb_grpc.add_EvaluatorServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with opened(f"grpc://127.0.0.1:{port}", **flags) as runner:
            yield servicer, runner
    finally:
        await server.stop(None)


@pytest.fixture
def served(tmp_path):
    with Served(f"{PLUGINS}:Scripted", {"folder": str(tmp_path)}) as served:
        yield served


def every_subset(actions, candidates, text_length):
    """The pools of one rollout whose actions share no candidate."""
    keys = [f"{row}" for row in range(actions * candidates)]
    texts = [key.ljust(text_length) for key in keys]
    table = CandidateTable("q", {}, "\0".join([*keys, ""]).encode(), texts=texts)
    owners = np.arange(len(keys)) // candidates
    members = [np.flatnonzero(mask >> owners & 1) for mask in range(1, 2**actions)]
    sizes = np.array([len(each) for each in members])
    return PoolCalls(table, sizes, np.concatenate(members), np.ones(len(keys)), fused=False)


async def test_bad_replies_are_failures_and_never_zeros():
    replies = {
        "returned an answer with no total, gains or error": [pb.Answer()],
        "returned 4 gains for a pool of 3": [pb.Answer(gains={"values": [1, 2, 3, 4]})],
        "failed: no bids": [pb.Answer(error="no bids")],
    }
    async with foreign() as (servicer, runner):
        servicer.reply = replies.get
        assert (await ask(runner, *replies)).errors == dict(enumerate(replies))
        servicer.reply = lambda _: [pb.Answer(total=1)] * 2
        with pytest.raises(BatchFailure, match="2 answers for a batch of 1"):
            await ask(runner, "q")
        servicer.reply = lambda _: [pb.Answer(gains={})]
        assert (await ask(runner, "q")).numbers.tolist() == [[0, 1]]


async def test_pools_arrive_with_every_column():
    random = np.random.default_rng(0)
    batch = [random_pools(random) for _ in range(20)]
    async with foreign() as (servicer, runner):
        await runner.run(batch, runner.info)
    arrived = []
    for pools in servicer.requests[0].rollouts:
        sent = pools.candidates
        keys = "".join(f"{key}\0" for key in sent.keys).encode()
        columns = [list(each) or None for each in (sent.values, sent.texts, sent.payloads)]
        table = CandidateTable(sent.query, dict(sent.context), keys, *columns)
        arrived.append(PoolCalls(table, pools.sizes, pools.rows, pools.rank_scores, fused=True))
    assert spelled_out(arrived) == spelled_out(batch)


async def test_each_kind_of_score():
    scores = {
        "a": pb.Score(value=2),
        "b": pb.Score(value=0),
        "c": pb.Score(),
        "d": pb.Score(error="timed out", retriable=True),
        "e": pb.Score(try_later={"retry_after_seconds": 3}),
    }
    async with foreign(kind="scorer") as (servicer, runner):
        servicer.reply = scores.get
        answers = await runner.run([CandidateTable("", {}, b"a\0b\0c\0d\0e\0")], runner.info)
    assert answers.numbers[:2, 1].tolist() == [2, 0]
    assert answers.errors == {2: "returned no value", 3: "failed: timed out"}
    assert (answers.retriable, waits(answers)) == ({3}, {4: 3})


async def test_what_each_status_means():
    code = grpc.StatusCode
    async with foreign() as (servicer, runner):
        servicer.status = code.INTERNAL, "out of memory"
        with pytest.raises(BatchFailure, match="INTERNAL: out of memory"):
            await ask(runner, "q")
        servicer.status = code.UNAVAILABLE, "warming up"
        with pytest.raises(UnavailableError, match="warming up"):
            await ask(runner, "q")
        servicer.status = code.RESOURCE_EXHAUSTED, "busy"
        assert waits(await ask(runner, "a", "b")) == {0: None, 1: None}
        servicer.status = code.RESOURCE_EXHAUSTED, "busy", (("grpc-retry-pushback-ms", "90000"),)
        assert waits(await ask(runner, "a")) == {0: 90}
        with pytest.raises(UnavailableError, match=r"foreign turns calls away, for .* more: busy"):
            await runner.ready()


async def test_requests_fit_grpcs_default_limit_and_a_larger_pool_fails_for_good():
    async with foreign() as (servicer, runner):
        batch = [every_subset(4, 100, 8000)] * 3
        assert (await runner.run(batch, runner.info)).numbers[:, 0].tolist() == [1] * 45
        assert len(servicer.received) == 3
        with pytest.raises(BatchFailure, match="larger than max"):
            await runner.run([every_subset(1, 100, 50_000)], runner.info)


@pytest.mark.parametrize("text_length", [2000, 4000, 8000])
async def test_long_texts_are_not_sent_again_for_each_pool(text_length):
    async with foreign([("grpc.max_receive_message_length", -1)]) as (servicer, runner):
        answers = await runner.run([every_subset(8, 200, text_length)], runner.info)
    assert answers.numbers[:, 0].tolist() == [1] * 255
    assert sum(servicer.received) < 5 * 1600 * text_length


async def test_answers_of_another_version_are_discarded():
    async with foreign() as (servicer, runner):
        servicer.declaration.version = "2"
        with pytest.raises(UnavailableError, match=r"foreign@1.* was replaced"):
            await ask(runner, "q")
        assert runner.info.label.startswith("foreign@2")
        assert await totals(runner, "q") == [1]


async def test_a_replica_without_the_packed_call_can_take_over():
    async with foreign() as (_, runner):
        runner.declaration.accepts_packed = True
        with pytest.raises(UnavailableError, match="RunPacked"):
            await ask(runner, "q")
        assert await totals(runner, "q") == [1]


async def test_a_hung_remote_times_out_and_does_not_hold_up_cached_groups():
    async with foreign(timeout=1) as (servicer, runner):
        servicer.awake.clear()
        with pytest.raises(BatchFailure, match="timed out after 1 s"):
            await ask(runner, "q")
        assert (await runner.identify()).label.startswith("foreign@1")


async def test_a_remote_that_is_down_is_not_ready_and_may_return_changed(served):
    async with opened(served.spec) as runner:
        before = runner.info
        served.stop(signal.SIGKILL)
        await until(lambda: runner._channel.get_state() is not grpc.ChannelConnectivity.READY)
        with pytest.raises(UnavailableError, match="cannot reach"):
            await runner.ready()
        assert await runner.identify() == before
        served.flags["settings"]["version"] = "2"
        await asyncio.to_thread(served.start)
        while await runner.identify() == before:
            await asyncio.sleep(0.05)
        assert runner.info.label.startswith("Scripted@2")
        assert await totals(runner, "q") == [1]


async def test_a_death_during_a_batch_is_a_crash_and_the_retry_waits_for_the_restart(served):
    async with opened(served.spec) as runner:
        with pytest.raises(BatchFailure, match="crashed") as failure:
            await ask(runner, "crash")
        assert (failure.value.reason, failure.value.crowded) == ("crash", True)
        retry = ask(runner, "q")
        await asyncio.to_thread(served.start)
        assert (await retry).numbers[0, 0] == 1


async def test_serve_finishes_its_batch_on_sigterm(served, tmp_path):
    async with opened(served.spec) as runner:
        asking = ask(runner, "wait")
        await until(lambda: batches(tmp_path))
        served.process.terminate()
        await asyncio.sleep(0.2)
        (tmp_path / "gate").touch()
        assert (await asking).numbers[0, 0] == 1
        assert await asyncio.to_thread(served.process.wait, 30) == 0


async def test_mutual_tls_and_a_token(tmp_path, monkeypatch):
    authority = trustme.CA()
    ca, pair = str(tmp_path / "ca.pem"), str(tmp_path / "pair.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    shared = {"token": "s3cret", "tls_cert": pair, "tls_key": pair}
    settings = {"folder": str(tmp_path)}
    with Served(f"{PLUGINS}:Scripted", settings, tls_client_ca=ca, **shared) as served:
        async with opened(served.spec, tls_ca=ca, **shared) as runner:
            assert await totals(runner, "q") == [1]
        with pytest.raises(CasiError, match="UNAUTHENTICATED") as refusal:
            async with opened(served.spec, tls_ca=ca, **shared | {"token": "guess"}):
                pass
        assert "guess" not in str(refusal.value)
        monkeypatch.setattr(remote, "START_SECONDS", 0.2)
        for flags in ({"token": "s3cret"}, {"token": "s3cret", "tls_ca": ca}, shared):
            with pytest.raises(CasiError, match=served.spec):
                async with opened(served.spec, **flags):
                    pass


async def test_settings_are_not_silently_dropped():
    with pytest.raises(CasiError, match="takes its settings where it is started"):
        async with opened("grpc://127.0.0.1:0", {"reserve": 1}):
            pass
