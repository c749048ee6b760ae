import asyncio
import signal
from contextlib import asynccontextmanager

import grpc
import pytest
import trustme

from casi import CasiError, EvaluatorError, UnavailableError
from casi.v1 import evaluator_pb2 as pb
from casi.v1 import evaluator_pb2_grpc as pb_grpc
from casi_server.evaluators import remote
from casi_server.evaluators.oracle import open_oracle
from tests.server.evaluators.bench import KEYS, RemoteEvaluator, until


class Foreign(pb_grpc.EvaluatorServiceServicer):
    """Written from the proto alone, as in another language. `reply` answers one pool."""

    def __init__(self):
        self.declaration = pb.Declaration(name="foreign", version="1")
        self.reply = lambda query: [pb.Answer(total=1)]
        self.awake = asyncio.Event()
        self.awake.set()

    async def Identify(self, request, context):
        await self.awake.wait()
        return pb.IdentifyResponse(declaration=self.declaration)

    async def Evaluate(self, request, context):
        await self.awake.wait()
        queries = [each.candidates.query for each in request.rollouts for _ in each.sizes]
        if "abort" in queries:
            await context.abort(grpc.StatusCode.INTERNAL, "out of memory")
        answers = [answer for query in queries for answer in self.reply(query)]
        return pb.EvaluateResponse(declaration=self.declaration, answers=answers)


@asynccontextmanager
async def foreign(bench, **flags):
    server, servicer = grpc.aio.server(), Foreign()
    pb_grpc.add_EvaluatorServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with bench.open(f"grpc://127.0.0.1:{port}", **flags):
            yield servicer
    finally:
        await server.stop(None)


async def test_bad_replies_are_failures_and_never_zeros(bench):
    replies = {
        "no total, gains or error": [pb.Answer()],
        "4 gains for a pool of 3": [pb.Answer(gains={"values": [1, 2, 3, 4]})],
        "NaN": [pb.Answer(gains={"values": [1, float("nan")]})],
        "2 answers for a batch of 1": [pb.Answer(total=1)] * 2,
        "failed: no bids": [pb.Answer(error="no bids")],
    }
    async with foreign(bench) as servicer:
        servicer.reply = replies.get
        for message in replies:
            with pytest.raises(EvaluatorError, match=message):
                await bench.ask(message)
        with pytest.raises(EvaluatorError, match="INTERNAL: out of memory"):
            await bench.ask("abort")
        servicer.reply = lambda _: [pb.Answer(gains={})]
        answers, _ = await bench.ask("NaN", need_gains=True)
        assert answers[0].tolist() == [0, 0, 0, 0]


async def test_requests_fit_a_grpc_servers_default_limit(bench):
    async with foreign(bench):
        assert await bench.totals("q", 40, texts=["é" * 150_000] * len(KEYS)) == ([1] * 40, 40)


async def test_answers_of_another_version_are_not_stored(bench):
    async with foreign(bench) as servicer:
        old = bench.questions("q")
        servicer.declaration.version = "2"
        with pytest.raises(UnavailableError, match=r"foreign@1.* was replaced"):
            await bench.ask("q")
        assert await bench.oracle.price(old) == 1
        assert bench.oracle.identity.label.startswith("foreign@2")
        assert await bench.totals("q") == ([1], 1)


async def test_a_hung_remote_times_out_and_does_not_hold_up_cached_groups(bench):
    async with foreign(bench, timeout=0.3) as servicer:
        await bench.ask("cached")
        servicer.awake.clear()
        with pytest.raises(EvaluatorError, match=r"timed out after 0\.3 s"):
            await bench.ask("new")
        assert (await bench.oracle.identify()).label.startswith("foreign@1")
        assert await bench.totals("cached") == ([1], 0)


async def test_a_remote_that_is_down_costs_nothing_and_may_return_changed(bench):
    with RemoteEvaluator(bench.settings) as evaluator:
        async with bench.open(evaluator.spec) as oracle:
            before = oracle.identity
            assert await bench.totals("q") == ([3], 1)
            evaluator.stop(signal.SIGKILL)
            await asyncio.sleep(0.1)
            with pytest.raises(UnavailableError, match="cannot reach"):
                await bench.ask("new")
            assert await oracle.identify() == before
            assert await bench.totals("q") == ([3], 0)
            assert bench.tally.charged == 1

            evaluator.settings["version"] = "2"
            evaluator.start()
            await asyncio.sleep(0.3)
            assert (await oracle.identify()).label.startswith("Scripted@2")
            assert await bench.totals("q") == ([3], 1)


async def test_serve_finishes_its_batch_on_sigterm(bench):
    with RemoteEvaluator(bench.settings) as evaluator:
        async with bench.open(evaluator.spec):
            asking = bench.ask("wait gate")
            await until(lambda: bench.asked)
            evaluator.process.terminate()
            await bench.open_gate()
            assert (await asking)[1] == 1
            assert await asyncio.to_thread(evaluator.process.wait, 30) == 0


async def test_mutual_tls_and_a_token(bench, monkeypatch):
    authority = trustme.CA()
    ca, pair = str(bench.folder / "ca.pem"), str(bench.folder / "pair.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    shared = {"token": "s3cret", "tls_cert": pair, "tls_key": pair}
    with RemoteEvaluator(bench.settings, tls_client_ca=ca, **shared) as evaluator:
        async with bench.open(evaluator.spec, tls_ca=ca, **shared):
            assert await bench.totals("q") == ([3], 1)
        with pytest.raises(CasiError, match="UNAUTHENTICATED") as refusal:
            async with bench.open(evaluator.spec, tls_ca=ca, **shared | {"token": "guess"}):
                pass
        assert "guess" not in str(refusal.value)
        monkeypatch.setattr(remote, "START_SECONDS", 0.2)
        for flags in ({"token": "s3cret"}, {"token": "s3cret", "tls_ca": ca}, shared):
            with pytest.raises(CasiError, match=evaluator.spec):
                async with bench.open(evaluator.spec, **flags):
                    pass


async def test_settings_are_not_silently_dropped(bench):
    flags = {"store": bench.store, "repeats": 1, "batch_size": 1, "concurrency": 1, "timeout": 1}
    with pytest.raises(CasiError, match="takes its settings where it is started"):
        async with open_oracle("evaluator", "grpc://127.0.0.1:0", {"reserve": 1}, **flags):
            pass
