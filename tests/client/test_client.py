import itertools
import pickle
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import casi
from casi.v1 import credit_pb2 as pb
from harness.servers import wait_until
from tests.client.scripted import ScriptedServer, error, group, groups, hold, ids, result


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def client(scripted):
    with casi.Client(scripted.address, run="exp", timeout=30) as client:
        yield client


def test_each_question_has_its_mode_and_only_real_calls_are_counted(scripted, client):
    assert client.assign(group("g")).id == "g"
    assert client.values(group("g")).tolist() == [7]
    assert client.plan(group("g")) == 3
    assert [values.tolist() for values in client.stream_values(groups(1))] == [[7]]
    assert list(client.stream_plans(groups(1))) == [3]
    values_and_plan = [pb.MODE_VALUES, pb.MODE_PLAN]
    assert [each.mode for each in scripted.requests] == [pb.MODE_UNSPECIFIED, *values_and_plan * 2]
    assert {each.run for each in scripted.requests} == {"exp"}
    assert client.evaluator_calls == 9


def test_results_keep_input_order_whatever_the_order_and_number_of_replies(scripted, client):
    scripted.answer = hold
    with ThreadPoolExecutor() as pool:
        results = pool.submit(list, client.stream(groups(50)))
        wait_until(lambda: len(scripted.requests) == 50)
        for request in reversed(scripted.requests):
            scripted.reply(result(request))
            scripted.reply(result(request))
        assert [each.id for each in results.result()] == ids(50)


def test_a_bad_group_fails_in_its_own_place(scripted, client):
    scripted.answer = lambda request: (
        error(request, pb.ERROR_CODE_EVALUATOR) if request.group.id == "bad" else result(request)
    )
    ragged = casi.Group([casi.Rollout([casi.Action("a", ["d"], [1.0, 2.0])], 0.0)])
    sent = [group(0), ragged, group("bad"), "not a group", group(1)]
    assert [type(each) for each in client.stream(sent, return_exceptions=True)] == [
        casi.Result,
        casi.InvalidInputError,
        casi.EvaluatorError,
        casi.InvalidInputError,
        casi.Result,
    ]
    results = client.stream(sent)
    assert next(results).id == "0"
    with pytest.raises(casi.InvalidInputError, match="rollout 0, action 0, rank_scores"):
        next(results)


def test_an_error_in_the_source_comes_after_the_earlier_results(client):
    def source():
        yield from groups(5)
        raise KeyError("in the source")

    results = client.stream(source(), return_exceptions=True)
    assert [next(results).id for _ in range(5)] == ids(5)
    with pytest.raises(KeyError, match="in the source"):
        next(results)


def test_a_group_may_be_changed_once_it_has_been_pulled(client):
    def source():
        reused = group("")
        for reused.id in ids(100):
            yield reused

    assert [each.id for each in client.stream(source())] == ids(100)


@pytest.mark.parametrize(("payload_bytes", "most"), [(0, 10), (8 * 2**20, 4)])
def test_the_window_is_bounded_in_groups_and_bytes(scripted, payload_bytes, most):
    scripted.answer = hold
    pulled = itertools.count()
    endless = (group(index, payload_bytes) for index in pulled)
    with ThreadPoolExecutor() as pool, casi.Client(scripted.address, window=10) as client:
        pool.submit(next, client.stream(endless))
        wait_until(lambda: len(scripted.requests) >= most)
    assert next(pulled) == most


def test_a_slow_source_gets_results_long_before_the_window_fills(scripted, client):
    def source():
        for index in itertools.count():
            yield group(index)
            wait_until(lambda sent=index: len(scripted.requests) > sent)

    assert next(client.stream(source())).id == "0"
    assert len(scripted.requests) < 64


def test_a_stream_shares_messages_of_bounded_size(scripted, client):
    list(client.stream(groups(500)))
    assert 16 <= max(len(each.requests) for each in scripted.messages) <= 32
    list(client.stream(groups(20, payload_bytes=1_300_000)))
    assert max(each.ByteSize() for each in scripted.messages) <= 4 * 2**20


def test_abandoning_a_stream_cancels_what_was_unanswered(scripted, client):
    scripted.answer = hold
    results = client.stream(groups(100))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next, results)
        wait_until(lambda: len(scripted.requests) == 100)
        head, *rest = in_order(scripted.requests)
        scripted.reply(result(head))
        assert first.result().id == "0"
    results.close()
    wait_until(lambda: len(scripted.cancelled) == 99)
    assert set(scripted.cancelled) == {each.token for each in rest}


def in_order(requests):
    return sorted(requests, key=lambda request: int(request.group.id))


def test_each_stream_and_each_lone_group_has_a_label_of_its_own(scripted, client):
    for _ in range(2):
        list(client.stream(groups(100)))
        client.assign(group(0))
    assert list(Counter(each.stream for each in scripted.requests).values()) == [100, 1, 100, 1]


def test_a_stream_that_hangs_holds_up_no_other_and_no_close(scripted, client):
    scripted.answer = lambda request: None if request.group.id == "stuck" else result(request)
    with ThreadPoolExecutor() as pool:
        pool.submit(list, client.stream(group("stuck") for _ in range(1000)))
        wait_until(lambda: len(scripted.requests) == 256)
        assert [each.id for each in client.stream(groups(300))] == ids(300)
        assert client.assign(group(0)).id == "0"
        client.close()
    wait_until(lambda: len(scripted.cancelled) == 256)


def test_a_deadline_cancels_its_group_and_spares_the_others(scripted):
    scripted.answer = lambda request: None if request.group.id == "1" else result(request)
    with casi.Client(scripted.address, timeout=1) as client:
        first, late, last = client.stream(groups(3), return_exceptions=True)
        assert wait_until(lambda: scripted.cancelled) == [in_order(scripted.requests)[1].token]
    assert (first.id, last.id) == ("0", "2")
    assert isinstance(late, casi.UnavailableError)
    assert "timeout of 1 s" in str(late)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_stream_that_is_getting_answers_does_not_time_out(scripted, order):
    scripted.answer = hold
    with ThreadPoolExecutor() as pool, casi.Client(scripted.address, timeout=2) as client:
        results = pool.submit(list, client.stream(groups(15)))
        wait_until(lambda: len(scripted.requests) == 15)
        for request in order(in_order(scripted.requests)):
            time.sleep(0.2)
            scripted.reply(result(request))
        assert [each.id for each in results.result()] == ids(15)


def test_a_silent_server_costs_a_window_one_timeout(scripted):
    scripted.answer = hold
    with casi.Client(scripted.address, timeout=0.5) as client:
        start = time.monotonic()
        errors = list(client.stream(groups(200), return_exceptions=True))
    assert time.monotonic() - start < 30
    assert [type(each) for each in errors] == [casi.UnavailableError] * 200


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"beta": 0.5}, "beta was 0.2 and is now 0.5"),
        ({"evaluator": "scripted@2"}, "evaluator was scripted@1 and is now scripted@2"),
    ],
)
def test_a_changed_server_is_refused_unless_accepted(scripted, client, change, words):
    with casi.Client(scripted.address, accept_changes=True) as tolerant:
        client.assign(group(0))
        tolerant.assign(group(0))
        scripted.answer = lambda request: result(request, **change)
        assert tolerant.assign(group(1)).id == "1"
    for remembering in (client, pickle.loads(pickle.dumps(client))):
        with pytest.raises(casi.ServerChangedError, match=words):
            list(remembering.stream(groups(1), return_exceptions=True))


def test_a_default_that_a_server_leaves_unstated_is_no_change(scripted, client):
    client.assign(group(0))
    scripted.answer = lambda request: result(request, beta=None)
    assert client.assign(group(1)).id == "1"


def test_threads_share_a_client(client):
    def work(thread):
        names = [f"{thread}/{index}" for index in range(100)]
        assert [each.id for each in client.stream(map(group, names))] == names
        assert client.assign(group(thread)).id == str(thread)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert client.evaluator_calls == 3 * 8 * 101


def test_closing_fails_groups_in_flight_and_later_calls(scripted, client):
    scripted.answer = hold
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.assign, group(0))
        wait_until(lambda: scripted.requests)
        client.close()
        assert "closed" in str(waiting.exception())
    with pytest.raises(casi.CasiError, match="closed"):
        client.describe()


def test_a_forgotten_client_leaves_no_threads(scripted):
    def threads():
        stacks = {ident: traceback.format_stack(f) for ident, f in sys._current_frames().items()}
        return {ident for ident, stack in stacks.items() if "casi/transport" in stack[0]}

    def ours():
        return threads() - others

    others = threads()
    client = casi.Client(scripted.address)
    assert not ours()
    client.assign(group(0))
    assert ours()
    del client
    wait_until(lambda: not ours())


def test_a_process_exits_quietly_in_the_middle_of_a_stream(scripted):
    code = (
        "import casi, itertools, sys\n"
        "results = casi.Client(sys.argv[1]).stream(itertools.repeat(casi.Group([])))\n"
        "next(results)"
    )
    command = [sys.executable, "-c", code, scripted.address]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")


INTERRUPTED = """
import itertools, sys
import casi

client, group = casi.Client(sys.argv[1], timeout=30), casi.Group([])

def interrupt_at(step):
    steps = itertools.count()

    def trace(frame, event, _):
        if event in ("call", "return") and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        client.describe(), client.assign(group), list(client.stream([group] * 2))
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return next(steps) > step

client.assign(group)
step = 0
while interrupt_at(step):
    step += 1
client.assign(group)
client.close()
print(step)
"""


def test_ctrl_c_at_any_call_or_return_hangs_neither_the_client_nor_close(scripted):
    command = [sys.executable, "-c", INTERRUPTED, scripted.address]
    assert int(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=120)) > 200


FORKING = """
import multiprocessing, sys
import casi

client = casi.Client(sys.argv[1])

def ask(_=None):
    try:
        return client.assign(casi.Group([], id="served")).id
    except casi.CasiError as error:
        return str(error)

for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply(ask))
    print(ask())
"""


def test_a_forked_worker_is_served_or_told_the_remedy(scripted):
    command = [sys.executable, "-c", FORKING, scripted.address]
    lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
    early_child, parent, late_child, parent_again = lines
    assert early_child == parent == parent_again == "served"
    assert "'spawn'" in late_child


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"address": "localhost"}, "HOST:PORT"),
        ({"address": "http://localhost:1"}, "HOST:PORT"),
        ({"address": "localhost:70000"}, "HOST:PORT"),
        ({"address": []}, "at least one"),
        ({"run": ""}, "run's name"),
        ({"run": "a\nb"}, "run's name"),
        ({"timeout": float("nan")}, "timeout"),
        ({"window": 0}, "window"),
        ({"token": "ends in a newline\n"}, "token"),
        ({"tls_ca": "missing.pem"}, "missing.pem"),
        ({"tls_key": "key.pem"}, "together"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, words):
    with pytest.raises(casi.InvalidInputError, match=words):
        casi.Client(**{"address": "localhost:1", **settings})


def test_importing_casi_loads_nothing_heavy():
    code = "import sys; old = set(sys.modules); import casi; print(*set(sys.modules) - old)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    assert not packages & {"casi_server", "click", "msgspec", "redis", "rich"}
