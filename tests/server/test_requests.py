"""Requests as another language's client would send them, good and bad."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import casi
from casi import limits
from casi.v1 import credit_pb2 as pb
from casi.v1 import credit_pb2_grpc
from casi.wire.framing import frame
from casi.wire.requests import encode_stream_request

ROLLOUT = {
    "advantage": 1,
    "candidate_counts": [2, 1],
    "keys": ["a", "b", "a"],
    "rank_scores": [2, 1, 2],
    "values": [4, 3, 4],
}


def request(token="bad", group=(), mode=0, run="", **changes):
    rollouts = [pb.Rollout(**ROLLOUT), pb.Rollout(**ROLLOUT | changes)]
    group = pb.Group(rollouts=rollouts, **dict(group))
    return pb.AssignRequest(token=token, run=run, mode=mode, group=group).SerializeToString()


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def exchange(channel, *requests):
    call = channel.stream_stream(
        "/casi.v1.CreditService/AssignStream", None, pb.AssignStreamResponse.FromString
    )
    replies = call(iter([encode_stream_request(requests)]), timeout=60)
    return {response.token: response for reply in replies for response in reply.responses}


BAD = [
    (request(values=[4, 3]), ["rollout 1", "values has 2 entries for 3"]),
    (request(rank_scores=[1] * 4), ["rollout 1", "rank_scores has 4 entries for 3"]),
    (request(keys=["a"]), ["rollout 1", "keys has 1 entries for 3"]),
    (request(keys=[]), ["rollout 1", "keys"]),
    (request(keys=["a", "b\0c", "a"]), ["rollout 1", "U+0000"]),
    (request(keys=[], packed_keys=b"a\0b\0"), ["rollout 1", "2 keys for 3"]),
    (request(keys=[], packed_keys=b"a\0b\0a\0b"), ["rollout 1", "zero byte"]),
    (request(keys=[], packed_keys=b"a\0\xff\0a\0"), ["rollout 1", "UTF-8"]),
    (request(packed_keys=b"a\0b\0a\0"), ["rollout 1", "not both"]),
    (request(action_keys=["only"]), ["rollout 1", "1 action_keys for 2"]),
    (request(text_indexes=[0, 0, 0]), ["rollout 1", "text_indexes", "not 0"]),
    (request(group={"texts": ["t"]}, text_indexes=[0, -2, 0]), ["text_indexes", "not -2"]),
    (request(group={"payloads": [b"p"]}, payload_indexes=[0, 1, 0]), ["payload_indexes", "not 1"]),
    (request(group={"texts": ["t", "u"]}, text_indexes=[0, 0, 1]), ["'a'", "two different texts"]),
    (request(unscored_actions=[2]), ["rollout 1", "unscored_actions", "not 2"]),
    (request(unscored_actions=[1]), ["rollout 1, action 1", "rank_score", "rrf"]),
    (request(values=[4, np.inf, 4], action_keys=["x", "y"]), ["action 0 ('x')", "'b'", "value"]),
    (request(advantage=None), ["rollout 1", "advantage is missing"]),
    (request(reward=np.nan), ["rollout 1", "reward"]),
    (request(mode=9), ["mode 9"]),
    (request(run="r" * 257), ["run", "256"]),
    (request(candidate_counts=[0] * 901), ["rollout 1", "actions", "900"]),
    (request(candidate_counts=[2**32 - 1]), ["candidates", str(limits.MAX_CANDIDATES)]),
    (request(group={"options": pb.Options(method="shap")}), ["method", "shapley"]),
    (request(group={"options": pb.Options.FromString(b"\x78\x01")}), ["unknown option", "15"]),
    (request() + frame(4, frame(2, b"\xff")), ["not a valid AssignRequest"]),
    (request() + frame(4, frame(5) * 2000), ["rollouts", "1024"]),
    (request() + frame(4, frame(5) * 10**7), ["rollouts", "1024"]),
    (request() + frame(4, frame(6) * 10**7), ["texts", "524,288"]),
    (request() + frame(4, frame(5, frame(4, bytes(10**7)))), ["actions", "900"]),
]


@pytest.mark.parametrize(("bad", "words"), BAD, ids=[" ".join(words) for _, words in BAD])
def test_a_bad_request_is_named_and_its_neighbours_are_served(channel, bad, words):
    responses = exchange(channel, request("before"), bad, request("after"))
    assert responses["bad"].error.code == pb.ERROR_CODE_INVALID
    for word in words:
        assert word in responses["bad"].error.message
    for token in ("before", "after"):
        assert responses[token].result.rollouts[1].credits == [5, 2]


def test_equal_texts_agree_whatever_their_indexes(channel):
    repeated = request("a", group={"texts": ["t", "t", ""]}, text_indexes=[0, 2, 1])
    distinct = request("b", group={"texts": ["t"]}, text_indexes=[0, -1, 0])
    responses = exchange(channel, repeated, distinct)
    assert responses["a"].result.rollouts[1] == responses["b"].result.rollouts[1]


def test_the_unary_call_works_from_generated_stubs(channel):
    stub = credit_pb2_grpc.CreditServiceStub(channel)
    response = stub.Assign(pb.AssignRequest.FromString(request("one")))
    assert response.token == "one"
    assert response.result.rollouts[0].advantages == pytest.approx([1.2, 0.8])


def test_the_deprecated_field_among_the_options_is_ignored(channel):
    marked = request("marked", {"options": pb.Options(has_turns=True)}, turns=[0, 1])
    responses = exchange(channel, marked, request("plain", turns=[0, 1]))
    assert responses["marked"].result.rollouts[1].credits == [7, 0]
    assert responses["marked"].result.rollouts == responses["plain"].result.rollouts


def test_health_and_reflection_know_the_service(channel):
    check = health_pb2.HealthCheckRequest(service="casi.v1.CreditService")
    status = health_pb2_grpc.HealthStub(channel).Check(check).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "casi.v1.CreditService" in database.get_services()
    assert database.FindFileContainingSymbol("casi.v1.CreditService").name == "casi/v1/credit.proto"


@pytest.mark.parametrize("shape", [(256, 2, 3), (2, 64, 5), (1, 3, 4096)])
def test_the_sizes_that_users_bring_are_served(server, shape):
    rollouts, actions, candidates = shape
    found = np.arange(candidates)
    action = casi.Action("", found, found, np.ones(candidates))
    group = casi.Group([casi.Rollout([action] * actions, 0)] * rollouts)
    with casi.Client(server.address) as client:
        result = client.assign(group)
    assert result.rollouts[-1].credits == pytest.approx([min(candidates, 10) / actions] * actions)


def test_too_much_work_is_refused(server):
    actions = [casi.Action("", range(100 * i, 100 * i + 100), None, [1] * 100) for i in range(16)]
    options = casi.Options("pr_rerun", fusion="rrf", top_k=100)
    with casi.Client(server.address) as client, pytest.raises(casi.CasiError, match="much work"):
        client.assign(casi.Group([casi.Rollout(actions, 0)] * 100, options=options))
