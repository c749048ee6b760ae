import json

from click.testing import CliRunner

import casi
from casi.cli import main
from tests.faults import workload
from tests.servers import CasiServer


def budget(server, *arguments):
    return CliRunner().invoke(main, ["budget", *arguments, "--server", server.address])


def test_set_spend_and_show(redis_server):
    flags = ["--redis-url", redis_server.url, *workload.evaluator_flags(workload.Gated)]
    with CasiServer(*flags) as server, casi.Client(server.address, run="exp") as client:
        assert budget(server, "show", "exp").output == "exp: no budget\n"
        assert budget(server, "set", "exp", "1000").output == (
            "exp: 1,000 of 1,000 calls left (0 spent, 0 reserved)\n"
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
