"""Nothing here connects: a client and a channel both wait for their first call."""

import pytest

import casi
from casi.transport.credentials import Credentials

ELSEWHERE = "casi.invalid:50051"


@pytest.mark.parametrize("addresses", [ELSEWHERE, ["localhost:1", ELSEWHERE], "[2001:db8::1]:1"])
def test_a_token_is_not_sent_to_another_machine_unencrypted(addresses):
    with pytest.raises(casi.InvalidInputError, match=r"unencrypted.*insecure=True") as raised:
        casi.Client(addresses, token="s3cret")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("address", "settings"),
    [
        ("localhost:1", {"token": "t"}),
        ("127.0.0.2:1", {"token": "t"}),
        ("[::1]:1", {"token": "t"}),
        (ELSEWHERE, {}),
        (ELSEWHERE, {"token": "t", "tls": True}),
        (ELSEWHERE, {"token": "t", "insecure": True}),
    ],
)
def test_what_exposes_no_token_or_was_asked_for_is_allowed(address, settings):
    assert address in repr(casi.Client(address, **settings))


def test_the_link_to_a_remote_evaluator_has_the_same_rule():
    with pytest.raises(casi.InvalidInputError, match="--evaluator-insecure"):
        Credentials(token="t").aio_channel(ELSEWHERE)
