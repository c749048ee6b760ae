"""The server as other languages see it: through reflection, with no stubs and no casi client."""

import json
import shlex

import pytest

from harness.programs import attempt, output
from harness.servers import CasiServer
from tests import manual

TOKEN = "only-for-this-test"
GRPCURL = ["grpcurl", "-plaintext", "-max-time", "30"]
WITH_TOKEN = [*GRPCURL, "-H", f"authorization: Bearer {TOKEN}"]

# The first action found d1 and d2, and the second found d2.
ROLLOUT = {
    "advantage": 0.5,
    "candidate_counts": [2, 1],
    "keys": ["d1", "d2", "d2"],
    "rank_scores": [9, 7, 7],
    "values": [2, 6, 6],
}


@pytest.fixture(scope="module")
def address():
    with CasiServer("--token", TOKEN) as server:
        yield server.address


def call(address, method, *requests):
    """The replies, which grpcurl prints as indented objects, one after another."""
    sent = "".join(map(json.dumps, requests))
    printed = output(*WITH_TOKEN, "-d", "@", address, method, input=sent)
    return json.loads("[" + printed.replace("}\n{", "},{") + "]")


def assert_is_the_answer(response):
    (rollout,) = response["result"]["rollouts"]
    assert rollout["credits"] == [5, 3]
    assert rollout["advantages"] == pytest.approx([0.7, 0.3])


def test_reflection_lists_the_services_to_those_with_the_token(address):
    listed = output(*WITH_TOKEN, address, "list").split()
    assert {"casi.v1.CreditService", "grpc.health.v1.Health"} <= set(listed)
    assert "Unauthenticated" in attempt(*GRPCURL, address, "list").stderr


@pytest.mark.parametrize("service", ["", "casi.v1.CreditService"])
def test_health(address, service):
    replies = call(address, "grpc.health.v1.Health/Check", {"service": service})
    assert replies == [{"status": "SERVING"}]


def test_assign(address):
    (response,) = call(address, "casi.v1.CreditService/Assign", {"group": {"rollouts": [ROLLOUT]}})
    assert_is_the_answer(response)


def test_the_manuals_command(server):
    command = manual.example("api.md", "grpcurl", "sh").replace("localhost:50051", server.address)
    response = json.loads(output(*shlex.split(command)))
    assert response["result"]["rollouts"][0]["credits"] == [5, 3]


def test_a_bad_group_does_not_end_a_stream(address):
    rollouts = {"bad": ROLLOUT | {"values": [2]}, "good": ROLLOUT}
    messages = [
        {"requests": [{"token": token, "group": {"rollouts": [rollout]}}]}
        for token, rollout in rollouts.items()
    ]
    replies = call(address, "casi.v1.CreditService/AssignStream", *messages)
    responses = {each["token"]: each for reply in replies for each in reply["responses"]}
    assert responses["bad"]["error"]["code"] == "ERROR_CODE_INVALID"
    assert_is_the_answer(responses["good"])
