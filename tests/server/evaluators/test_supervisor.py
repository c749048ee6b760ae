"""The worker process: its faults, its restarts, and its identity."""

import asyncio
import shutil

import psutil
import pytest

from casi import CasiError, EvaluatorError, UnavailableError
from tests.server.evaluators.bench import PLUGINS, until


@pytest.mark.parametrize("query", ["sleep 60", "hog"])
async def test_a_hang_fails_only_its_own_batch(bench, query):
    async with bench.open(timeout=0.7):
        hung = bench.ask(query)
        await until(lambda: bench.asked)
        behind = bench.ask("behind")
        with pytest.raises(EvaluatorError, match=r"timed out after 0\.7 s"):
            await hung
        assert (await behind)[1] == 1
    assert bench.queries == [query, "behind"]
    assert bench.batches[0]["pid"] != bench.batches[1]["pid"]


async def test_waiting_for_a_turn_is_not_part_of_the_time_out(bench):
    async with bench.open(timeout=1.2, batch_size=1):
        assert await bench.totals("sleep 0.7", 2) == ([3, 5], 2)


async def test_a_crash_among_concurrent_batches_is_traced_to_its_group(bench):
    async with bench.open(concurrency=2, batch_size=1):
        bystander = bench.ask("wait gate")
        await until(lambda: bench.asked)
        culprit = bench.ask("crash")
        await until(lambda: len({batch["pid"] for batch in bench.batches}) > 1)
        await bench.open_gate()
        with pytest.raises(EvaluatorError, match="crashed"):
            await culprit
        assert (await bystander)[1] == 2
    assert len(bench.asked) == bench.tally.charged == 4


@pytest.mark.parametrize("name", ["Scripted", "Awaiting"])
async def test_concurrency_is_bounded(bench, name):
    async with bench.open(f"{PLUGINS}:{name}", concurrency=3, batch_size=1):
        asking = bench.ask("wait gate", 9)
        await until(lambda: len(bench.batches) == 3)
        await asyncio.sleep(0.1)
        assert (len(bench.batches), bench.tally.charged) == (3, 4)
        await bench.open_gate()
        assert (await asking)[1] == 9


async def test_a_worker_killed_while_idle_costs_nothing_and_leaves_no_children(bench):
    async with bench.open():
        await bench.ask("spawn")
        worker = psutil.Process(bench.batches[0]["pid"])
        (child,) = worker.children()
        worker.kill()
        assert await bench.totals("q") == ([3], 1)
        await until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not psutil.pid_exists(bench.batches[1]["pid"])


async def test_an_edit_takes_effect_under_a_new_identity_when_the_worker_restarts(bench):
    file = shutil.copy(PLUGINS, bench.folder / "mine.py")
    source = file.read_text()
    async with bench.open(f"{file}:Scripted") as oracle:
        before = oracle.identity
        file.write_text(source + "def broken(")
        assert await bench.totals("q") == ([3], 1)
        with pytest.raises(EvaluatorError):
            await bench.ask("crash")
        with pytest.raises(UnavailableError, match=r"cannot restart.*SyntaxError"):
            await bench.ask("other")
        file.write_text(source.replace("pool.keys[:2]", "pool.keys[:1]"))
        with pytest.raises(UnavailableError, match="replaced"):
            await bench.ask("other")
        assert oracle.identity.label != before.label
        assert await bench.totals("q") == ([1], 1)
    assert len(bench.asked) == bench.tally.charged == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import os; os._exit(3)", "exited with status 3 while it was loading"),
        ("import absent_library", r"cannot load .*No module named 'absent_library'"),
    ],
)
async def test_a_plugin_that_cannot_load_says_why(bench, source, message):
    (bench.folder / "bad.py").write_text(source)
    children = psutil.Process().children()
    with pytest.raises(CasiError, match=message):
        async with bench.open(f"{bench.folder}/bad.py:Bad"):
            pass
    assert psutil.Process().children() == children
