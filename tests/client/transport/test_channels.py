import gc
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import psutil
import pytest

import casi
from casi.v1 import credit_pb2 as pb
from harness.servers import free_port, wait_until
from tests.client.scripted import ScriptedServer, error, group, groups, hold, ids, result

Code = grpc.StatusCode


def failing_first(count, fault):
    faults = [fault] * count
    return lambda request: faults.pop()(request) if faults else result(request)


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: error(request, pb.ERROR_CODE_UNAVAILABLE),
        lambda _: Code.UNAVAILABLE,
        lambda _: Code.CANCELLED,
        lambda _: Code.OK,
        lambda _: (Code.INTERNAL, "Received RST_STREAM with error code 2"),
    ],
)
def test_a_passing_fault_is_resent_with_the_same_token(fault):
    with ScriptedServer(failing_first(2, fault)) as server, casi.Client(server.address) as client:
        assert client.assign(group(0)).id == "0"
    assert server.requests == [server.requests[0]] * 3


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda request: error(request, pb.ERROR_CODE_INVALID), casi.InvalidInputError),
        (lambda request: error(request, pb.ERROR_CODE_EVALUATOR), casi.EvaluatorError),
        (lambda request: error(request, pb.ERROR_CODE_BUDGET), casi.BudgetError),
        (lambda request: error(request, pb.ERROR_CODE_UNSPECIFIED), casi.CasiError),
        (lambda _: Code.INTERNAL, casi.CasiError),
        (lambda _: Code.RESOURCE_EXHAUSTED, casi.CasiError),
    ],
)
def test_a_lasting_fault_is_not_resent_and_fails_no_later_group(fault, kind):
    with ScriptedServer(failing_first(1, fault)) as server, casi.Client(server.address) as client:
        with pytest.raises(casi.CasiError, match="scripted") as raised:
            client.assign(group(0))
        assert raised.type is kind
        assert client.assign(group(1)).id == "1"
    assert len(server.requests) == 2


@pytest.mark.parametrize("fault", [hold, lambda _: Code.UNAVAILABLE, lambda _: Code.OK])
def test_no_call_is_left_for_the_callers_thread_to_free(fault):
    """Its finalizer would swallow a Ctrl-C."""

    def calls():
        return sum(issubclass(type(each), grpc.Future) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = calls()
        with ScriptedServer(fault) as server, casi.Client(server.address, timeout=0.5) as client:
            with pytest.raises(casi.UnavailableError):
                client.assign(group(0))
            wait_until(lambda: calls() <= before, 10)
    finally:
        gc.enable()


def test_the_deadline_names_the_fault_that_was_being_retried():
    with (
        ScriptedServer(lambda each: error(each, pb.ERROR_CODE_UNAVAILABLE, "Redis")) as server,
        casi.Client(server.address, timeout=1) as client,
        pytest.raises(casi.UnavailableError, match="1 s: Redis"),
    ):
        client.assign(group(0))
    assert len(server.requests) < 10


def test_groups_are_spread_and_a_dead_address_is_passed_over():
    with (
        ScriptedServer() as one,
        ScriptedServer() as two,
        casi.Client([f"127.0.0.1:{free_port()}", one.address, two.address]) as client,
    ):
        assert [each.id for each in client.stream(groups(1000))] == ids(1000)
    assert min(len(one.requests), len(two.requests)) > 100
    assert len(one.requests) + len(two.requests) == 1000


def test_only_unanswered_groups_move_to_another_replica():
    port = free_port()

    with ScriptedServer(lambda each: result(each) if each.group.id < "5" else None) as dying:
        client = casi.Client([dying.address, f"127.0.0.1:{port}"])
        results = client.stream(groups(10))
        assert [next(results).id for _ in range(5)] == ids(5)
    with ScriptedServer(port=port) as heir, client:
        assert [each.id for each in results] == ids(10)[5:]
    assert sorted(each.group.id for each in heir.requests) == ids(10)[5:]


def test_a_connection_is_replaced_at_the_servers_maximum_age():
    with (
        ScriptedServer(options=[("grpc.max_connection_age_ms", 200)]) as server,
        casi.Client(server.address) as client,
    ):
        wait_until(lambda: len(list(client.stream(groups(50)))) == 50 and len(server.peers) > 2)


def test_a_stopping_server_may_answer_what_it_has_accepted():
    with (
        ThreadPoolExecutor() as pool,
        ScriptedServer(hold) as server,
        casi.Client(server.address, timeout=30) as client,
    ):
        accepted = pool.submit(client.assign, group(0))
        (request,) = wait_until(lambda: server.requests)
        server.stop(60)
        turned_away = pool.submit(client.assign, group(1))
        assert wait([turned_away], 1).not_done
        server.reply(result(request))
        assert accepted.result().id == "0"


TOO_LARGE = (Code.UNKNOWN, "Received http2 header with status: 413")


def test_calls_shrink_to_what_a_proxy_takes_and_a_larger_group_is_told_the_remedy():
    def answer(request):
        size = next(
            each.ByteSize() for each in reversed(server.messages) if request in each.requests
        )
        return TOO_LARGE if size > 2**20 else result(request)

    sent = [*groups(100, 100_000), group("large", 2**21), group("last")]
    with ScriptedServer(answer) as server, casi.Client(server.address) as client:
        *served, refused, last = client.stream(sent, return_exceptions=True)
    assert [each.id for each in [*served, last]] == [*ids(100), "last"]
    assert "client_max_body_size" in str(refused)


def test_an_address_that_never_answers_fails_every_call_without_the_full_timeout():
    port = free_port()
    address = f"localhost:{port}"
    with casi.Client(address, connect_timeout=0.2) as client:
        errors = list(client.stream(groups(1000), return_exceptions=True))
        with pytest.raises(casi.UnavailableError, match=f"cannot reach {address}.*refused"):
            client.describe()
        assert [type(each) for each in errors] == [casi.UnavailableError] * 1000
        with ScriptedServer(port=port):
            wait_until(lambda: next(client.stream_plans([group(0)], return_exceptions=True)) == 3)


def test_a_name_is_resolved_again_and_its_old_channel_finishes_its_calls(monkeypatch):
    def connections():
        found = psutil.Process().net_connections()
        return [each for each in found if each.raddr and each.raddr.port == old.port]

    hosts = ["127.0.0.1"]
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (host, 0)) for host in hosts]
    )
    with (
        ThreadPoolExecutor() as pool,
        ScriptedServer(hold) as old,
        ScriptedServer(host="127.0.0.2", port=old.port) as new,
        casi.Client(f"localhost:{old.port}", timeout=30) as client,
    ):
        slow = pool.submit(client.assign, group("slow"))
        (request,) = wait_until(lambda: old.requests)
        old.answer, hosts[:] = result, ["127.0.0.2", "::1"]
        wait_until(lambda: client.assign(group(1)) and new.requests)
        old.reply(result(request))
        assert slow.result().id == "slow"
        assert "slow" not in {each.group.id for each in new.requests}
    wait_until(lambda: not connections())


def test_a_name_that_does_not_resolve(monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with (
        casi.Client("localhost:1", connect_timeout=0.1) as client,
        pytest.raises(casi.UnavailableError, match=r"localhost:1.*not known"),
    ):
        client.assign(group(0))


def test_a_port_that_accepts_and_stays_silent():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        casi.Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.3) as client,
    ):
        for call in (client.describe, lambda: client.assign(group(0))):
            with pytest.raises(casi.UnavailableError, match="no reply"):
                call()


def test_a_server_that_has_answered_is_waited_for_past_the_connect_timeout():
    with ThreadPoolExecutor() as pool:
        with ScriptedServer(hold) as first:
            client = casi.Client(first.address, connect_timeout=0.01)
            waiting = pool.submit(client.assign, group(0))
            wait_until(lambda: first.requests)
        assert wait([waiting], 0.5).not_done
        with ScriptedServer(port=first.port), client:
            assert waiting.result().id == "0"
