"""What holds wherever a plug-in runs."""

import dataclasses

import numpy as np
import pytest

from casi import UnavailableError
from casi.plugins.calls import CandidateTable, PoolCalls
from casi.plugins.runners.base import BatchFailure
from tests.client.plugins.runners.harness import (
    ask,
    batches,
    random_pools,
    random_table,
    running,
    spelled_out,
    totals,
    until,
    waits,
)
from tests.client.plugins.runners.plugins import worth

pytestmark = pytest.mark.parametrize("place", ["worker", "remote"])


@pytest.mark.parametrize("name", ["Gains", "TableGains"])
async def test_an_evaluator_sees_every_column_and_its_gains_come_back_in_order(place, name):
    random = np.random.default_rng(0)
    wide = CandidateTable("", {}, "".join(f"{row}\0" for row in range(70_000)).encode())
    rows = np.arange(70_000)[::-1]
    wide = PoolCalls(wide, np.array([70_000]), rows, np.arange(70_000.0), fused=False)
    async with running(place, name) as runner:
        for count in [*random.integers(1, 4, 15), 0]:
            batch = [random_pools(random) for _ in range(count)] or [wide]
            answers = await runner.run(batch, runner.info)
            assert (answers.errors, answers.deferred) == ({}, {})
            for row, pool in zip(answers.numbers.tolist(), spelled_out(batch), strict=True):
                gains = [worth(*candidate) for candidate in pool]
                padding = [0] * (len(row) - 2 - len(gains))
                assert row == [sum(gains), 1, *gains, *padding][: len(row)]


async def test_a_scorer_sees_every_column(place):
    random = np.random.default_rng(1)
    async with running(place, "Scores", kind="scorer") as runner:
        for _ in range(10):
            tables = [random_table(random, random.integers(1, 99)) for _ in range(3)]
            batch = [dataclasses.replace(table, values=None) for table in tables]
            expected = [[worth(*each), len(each[2])] for (each,) in spelled_out(batch)]
            assert (await runner.run(batch, runner.info)).numbers.tolist() == expected


async def test_try_later_and_failures(place, tmp_path):
    async with running(place, "Scripted", {"folder": str(tmp_path)}) as runner:
        answers = await ask(runner, "a", "defer", "b", "stumble")
        assert answers.numbers[[0, 2], 0].tolist() == [1, 1]
        assert vars(answers.deferred[1]) == {
            "retry_after": 0.25,
            "reason": "busy",
            "alone": True,
        }
        assert (answers.errors, answers.retriable) == ({3: "failed: timed out"}, {3})
        assert waits(await ask(runner, "refuse", "a")) == {0: None, 1: None}
        for query, words in [("raise", r"corrupt \(plugins.py, line"), ("exit", "goodbye")]:
            with pytest.raises(BatchFailure, match=words) as failure:
                await ask(runner, query)
            assert (failure.value.reason, failure.value.crowded) == ("error", False)
        assert (await ask(runner, "sleep 0.05")).seconds >= 0.04
    assert {(batch["pid"], batch["main_thread"]) for batch in batches(tmp_path)} == {
        (batches(tmp_path)[0]["pid"], True)
    }


async def test_a_version_that_changes_is_seen_at_once_even_during_a_batch(place, tmp_path):
    version = tmp_path / "version"
    version.write_text("0")
    async with running(place, "InTraining", {"folder": str(tmp_path)}) as runner:
        straddling = ask(runner, "wait")
        await until(lambda: batches(tmp_path))
        behind = ask(runner, "behind")
        for step in range(1, 20):
            version.write_text(str(step))
            assert (await runner.identify()).label.startswith(f"InTraining@{step}+")
        (tmp_path / "gate").touch()
        with pytest.raises(UnavailableError, match=r"InTraining@0.* was replaced"):
            await straddling
        assert waits(await behind) == {0: None}
        assert await totals(runner, "new") == [1]
    assert [batch["query"] for batch in batches(tmp_path)] == ["wait", "new"]


async def test_children_that_a_plugin_forks_behave_as_in_a_script(place):
    async with running(place, "Forking") as runner:
        for _ in range(10):
            assert await totals(runner, "a", "b") == [1, 1]


async def test_a_version_is_read_once_for_a_batch_and_must_not_move_with_each(place):
    async with running(place, "Restless") as runner:
        for _ in range(4):
            with pytest.raises(UnavailableError, match="was replaced"):
                await ask(runner, "q")
        with pytest.raises(BatchFailure, match="changes its version during every batch"):
            await ask(runner, "q")
        assert runner.declaration.version == "5 batches, 1 read since"
