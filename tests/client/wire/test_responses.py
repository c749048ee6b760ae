"""Clients and servers of different versions meet during a rolling deploy."""

from dataclasses import replace

import pytest

import casi
from casi.options import DECLARATIONS
from casi.v1 import credit_pb2 as pb
from casi.wire.requests import encode_request
from casi.wire.responses import decode_error, decode_stated_options, encode_stated_options

FIRST_OPTIONS = range(1, 12)  # the field numbers that every version knows; it refuses any other
DEFAULTS = casi.Options(**{name: each.default for name, each in DECLARATIONS.items()})


def newer_fields(options):
    return [field.number for field, _ in options.ListFields() if field.number not in FIRST_OPTIONS]


def sent_options(turn):
    group = casi.Group([casi.Rollout([], 0), casi.Rollout([casi.Action(turn=turn)], 0)])
    return pb.AssignRequest.FromString(encode_request(group, token="t", run="r")).group.options


def test_a_server_that_does_not_know_turns_refuses_them_and_the_error_says_why():
    assert not newer_fields(sent_options(None))
    (number,) = newer_fields(sent_options(0))
    message = f"unknown option, with field number {number}"
    error = decode_error(pb.Error(code=pb.ERROR_CODE_INVALID, message=message))
    assert isinstance(error, casi.InvalidInputError)
    assert str(error) == "the server is too old to know turns; upgrade it"


def test_a_client_that_does_not_know_baselines_can_read_the_default_options():
    assert not newer_fields(encode_stated_options(DEFAULTS))


@pytest.mark.parametrize("baseline", ["auto", "rollout", "group"])
def test_stated_options_read_back(baseline):
    options = replace(DEFAULTS, baseline=baseline)
    assert decode_stated_options(encode_stated_options(options)) == options
