"""The worker process: its faults, its restarts, and its identity."""

import asyncio
import shutil

import psutil
import pytest
from structlog.testing import capture_logs

from casi import CasiError, UnavailableError
from casi.plugins.runners.base import BatchFailure
from tests.client.plugins.runners.harness import (
    PLUGINS,
    ask,
    batches,
    opened,
    running,
    totals,
    until,
)


@pytest.fixture
def scripted(tmp_path):
    def scripted(name="Scripted", **flags):
        return running("worker", name, {"folder": str(tmp_path)}, **flags)

    return scripted


@pytest.mark.parametrize(
    ("query", "words", "reason"),
    [
        ("sleep 60", "timed out after 1 s", "timeout"),
        ("hog", "timed out after 1 s", "timeout"),
        ("crash", "crashed: it exited with status 7", "crash"),
    ],
)
async def test_a_hang_or_a_crash_fails_only_its_own_batch(scripted, tmp_path, query, words, reason):
    async with scripted(timeout=1) as runner:
        guilty, behind = ask(runner, query), ask(runner, "behind")
        with pytest.raises(BatchFailure, match=words) as failure:
            await guilty
        assert (failure.value.reason, failure.value.crowded) == (reason, reason == "crash")
        assert list((await behind).deferred) == [0]
        assert await totals(runner, "behind") == [1]
    first, second = batches(tmp_path)
    assert (first["query"], second["query"]) == (query, "behind")
    assert first["pid"] != second["pid"]


async def test_waiting_for_a_turn_is_not_part_of_the_time_out(scripted):
    async with scripted(timeout=1.5) as runner:
        answers = await asyncio.gather(*(ask(runner, "sleep 0.5") for _ in range(4)))
    assert max(each.seconds for each in answers) < 1.5


async def test_a_crash_among_concurrent_batches_blames_none_for_certain(scripted, tmp_path):
    async with scripted(concurrency=2) as runner:
        bystander = ask(runner, "wait")
        await until(lambda: batches(tmp_path))
        failures = await asyncio.gather(bystander, ask(runner, "crash"), return_exceptions=True)
    assert [(each.reason, each.crowded) for each in failures] == [("crash", True)] * 2


@pytest.mark.parametrize("name", ["Scripted", "Awaiting"])
async def test_concurrency_is_bounded(scripted, tmp_path, name):
    async with scripted(name, concurrency=3) as runner:
        asking = [ask(runner, "wait") for _ in range(5)]
        await until(lambda: len(batches(tmp_path)) == 3)
        await asyncio.sleep(0.1)
        assert (len(batches(tmp_path)), runner.slots) == (3, 4)
        (tmp_path / "gate").touch()
        assert [(await each).numbers[0, 0] for each in asking] == [1] * 5


async def test_a_worker_killed_while_idle_fails_nothing_and_leaves_no_children(scripted, tmp_path):
    async with scripted() as runner:
        await ask(runner, "spawn")
        worker = psutil.Process(batches(tmp_path)[0]["pid"])
        (child,) = worker.children()
        worker.kill()
        while (answers := await ask(runner, "q")).deferred:  # until the death is noticed
            await asyncio.sleep(0.01)
        assert answers.numbers[0, 0] == 1
        await until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not psutil.pid_exists(batches(tmp_path)[1]["pid"])


async def test_an_edit_takes_effect_under_a_new_identity_when_the_worker_restarts(tmp_path):
    file = shutil.copy(PLUGINS, tmp_path / "mine.py")
    source = file.read_text()
    async with opened(f"{file}:Scripted", {"folder": str(tmp_path)}) as runner:
        before = runner.info
        file.write_text(source + "def broken(")
        assert await totals(runner, "q") == [1]
        with pytest.raises(BatchFailure):
            await ask(runner, "crash")
        with pytest.raises(UnavailableError, match=r"cannot restart.*SyntaxError"):
            await runner.ready()
        file.write_text(source.replace("pool.query, 1.0)", "pool.query, 2.0)"))
        with pytest.raises(UnavailableError, match="replaced"):
            await ask(runner, "q")
        assert (await runner.identify()).label != before.label
        assert await totals(runner, "q") == [2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import os; os._exit(3)", "^the plug-in exited with status 3 while it was loading"),
        ("import absent_library", r"^cannot load .*No module named 'absent_library'"),
    ],
)
async def test_a_plugin_that_cannot_load_says_why(tmp_path, source, message):
    (tmp_path / "bad.py").write_text(source)
    children = psutil.Process().children()
    with pytest.raises(CasiError, match=message):
        async with opened(f"{tmp_path}/bad.py:Bad"):
            pass
    assert psutil.Process().children() == children


async def test_what_it_prints_is_logged_without_its_secrets(tmp_path):
    settings = {"folder": str(tmp_path), "api_key": "hunter2", "model": "large"}
    settings |= {"secret_settings": ["login"], "login": {"pem": "line one\nline two"}}
    with capture_logs() as logs:
        async with running("worker", "Scripted", settings) as runner:
            await ask(runner, "print hunter2 for large, and line one\nline two")
    assert [each["line"] for each in logs] == [
        r"loading with {'pem': '***\n***'}",
        "*** for large, and ***",
        "***",
    ]
