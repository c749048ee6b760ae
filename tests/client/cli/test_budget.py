import asyncio
import json
from contextlib import AsyncExitStack

from click.testing import CliRunner

import casi
from casi.cli import main
from harness import workload
from harness.servers import CasiServer
from tests.server.store.harness import Relay


def budget(server, *arguments):
    return CliRunner().invoke(main, ["budget", *arguments, "--server", server.address])


def test_set_spend_and_show(redis_server):
    flags = ["--redis-url", redis_server.url, *workload.evaluator_flags(workload.Gated)]
    with CasiServer(*flags) as server, casi.Client(server.address, run="exp") as client:
        assert budget(server, "show", "exp").output == "exp: no budget\n"
        assert budget(server, "set", "exp", "1000").output == (
            "exp: 1,000 of 1,000 calls left (0 spent)\n"
        )
        calls = client.assign(workload.group(0)).evaluator_calls
        assert calls > 0
        assert json.loads(budget(server, "show", "exp", "--json").output) == {
            "run": "exp",
            "total": 1000,
            "spent": calls,
            "reserved": 0,
            "remaining": 1000 - calls,
        }
        assert client.set_budget(0) == client.budget() == casi.Budget("exp", 0, calls)


def test_a_server_without_redis_says_so(server):
    ended = budget(server, "set", "exp", "5")
    assert ended.exit_code == 1
    assert "Redis" in ended.output


def test_add_list_and_delete(redis_server):
    with CasiServer("--redis-url", redis_server.url) as server:
        assert budget(server, "list").output == "no budgets\n"
        assert "no budget to add to" in budget(server, "add", "b", "5").output
        assert "whole number of calls" in budget(server, "set", "b", "1.5").output
        budget(server, "set", "b", "1e6")
        budget(server, "set", "a", "7")
        budget(server, "add", "b", "2.5e5")
        assert budget(server, "list").output == (
            "a: 7 of 7 calls left (0 spent)\nb: 1,250,000 of 1,250,000 calls left (0 spent)\n"
        )
        assert budget(server, "delete", "b").output == "b: no budget\n"
        assert "b had no budget to delete" in budget(server, "delete", "b").output
        assert json.loads(budget(server, "list", "--json").output)["run"] == "a"


async def test_only_the_budget_token_changes_budgets(redis_server):
    env = {"CASI_TOKEN": "trainer", "CASI_BUDGET_TOKEN": "owner", "CASI_BUDGET": "1e3"}
    with CasiServer("--redis-url", redis_server.url, env=env) as server:
        for change in (["set", "exp", "5"], ["add", "exp", "5"], ["delete", "exp"]):
            refused = budget(server, *change, "--token", "trainer")
            assert refused.exit_code == 1
            assert "--budget-token" in refused.output
        assert "1,000 of 1,000" in budget(server, "show", "exp", "--token", "trainer").output
        assert "missing or wrong" in budget(server, "list", "--budget-token", "guess").output
        tokens = ["--token", "trainer", "--budget-token", "owner"]
        assert "1,005 of 1,005" in budget(server, "add", "exp", "5", *tokens).output
        async with casi.AsyncClient(server.address, run="exp", token="owner") as client:
            assert await client.add_budget(1e2) == casi.Budget("exp", 1105)
            assert await client.list_budgets() == [casi.Budget("exp", 1105)]
            assert await client.delete_budget() == casi.Budget("exp", 1000)


def test_a_budget_token_alone_leaves_the_rest_open():
    with CasiServer(env={"CASI_BUDGET_TOKEN": "owner"}) as server:
        assert "--budget-token" in budget(server, "set", "exp", "5").output
        assert budget(server, "show", "exp").output == "exp: no budget\n"


async def test_an_addition_whose_reply_is_lost_is_retried_and_counts_once(redis_server):
    async with Relay(redis_server) as relay, AsyncExitStack() as stack:
        # The relay needs this thread's loop while the server starts.
        server = await asyncio.to_thread(stack.enter_context, CasiServer("--redis-url", relay.url))
        async with casi.AsyncClient(server.address, run="exp") as client:
            await client.set_budget(10)
            relay.lose(b"\r\nadd\r\n", times=3, delivered=True)
            assert await client.add_budget(5) == casi.Budget("exp", 15)
            assert len(relay.lost) == 3
