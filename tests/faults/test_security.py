import contextlib
import shutil
import socket
import subprocess
import sys
import time

import pytest
import trustme

import casi
from harness import workload
from harness.servers import CasiServer

TOKEN = "right-token-4f1c"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Paths of an authority, of what it signed, and of a stranger's equivalents."""
    folder, blobs = tmp_path_factory.mktemp("tls"), {}
    for owner in ("", "stranger_"):
        authority = trustme.CA()
        blobs[f"{owner}ca"] = authority.cert_pem
        for side, name in (("server", "localhost"), ("client", "trainer")):
            leaf = authority.issue_cert(name)
            blobs[f"{owner}{side}_cert"] = leaf.cert_chain_pems[0]
            blobs[f"{owner}{side}_key"] = leaf.private_key_pem
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: folder / name for name in blobs}


def tls_flags(pem):
    return ["--tls-cert", pem["server_cert"], "--tls-key", pem["server_key"]]


@pytest.fixture(scope="module")
def with_token(pem):
    with CasiServer(*tls_flags(pem), "--log-level", "debug", env={"CASI_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture(scope="module")
def mutual(pem):
    with CasiServer(*tls_flags(pem), "--tls-client-ca", pem["ca"]) as server:
        yield server


def assign(server, host="localhost", **settings):
    with casi.Client(f"{host}:{server.port}", **settings) as client:
        return client.assign(workload.group(0))


def refusal(server, **settings):
    """Waiting would end in an UnavailableError, so a plain CasiError shows that there was none."""
    with pytest.raises(casi.CasiError) as raised:
        assign(server, **settings)
    assert raised.type is casi.CasiError, raised.value
    return str(raised.value)


def test_tls_with_a_token(with_token, pem):
    assert assign(with_token, tls_ca=pem["ca"], token=TOKEN).id == "0"
    assert TOKEN not in with_token.log


@pytest.mark.parametrize("token", [None, "wrong-token", TOKEN[:-1], TOKEN + "x"])
def test_a_wrong_token(with_token, pem, token):
    message = refusal(with_token, tls_ca=pem["ca"], token=token)
    assert "token is missing or wrong" in message
    assert "-token" not in message + with_token.log


def test_every_call_needs_the_token_but_the_health_check():
    with CasiServer(env={"CASI_TOKEN": TOKEN}) as server, workload.channel(server) as channel:
        assert workload.is_serving(channel)
        for method in ("Assign", "Describe", "SetBudget", "GetBudget"):
            call = channel.unary_unary(f"/casi.v1.CreditService/{method}").future(b"", timeout=30)
            assert call.code().name == "UNAUTHENTICATED"
        assert (
            workload.raw_stream(channel)(iter([b""]), timeout=30).code().name == "UNAUTHENTICATED"
        )


def test_a_tls_server_survives_many_connections_at_once(with_token, pem):
    for _ in range(100):
        with contextlib.ExitStack() as stack:
            for _ in range(24):
                stack.enter_context(socket.create_connection(("127.0.0.1", with_token.port), 30))
            time.sleep(0.02)
    assert assign(with_token, tls_ca=pem["ca"], token=TOKEN).id == "0"


def test_a_server_that_the_client_cannot_trust(with_token, pem):
    assert "TLS failed" in refusal(with_token, tls_ca=pem["stranger_ca"], token=TOKEN)
    assert "TLS failed" in refusal(with_token, tls=True, token=TOKEN)
    assert "TLS failed" in refusal(with_token, host="127.0.0.1", tls_ca=pem["ca"], token=TOKEN)


def test_tls_to_a_plain_server(server, pem):
    assert "TLS failed" in refusal(server, tls_ca=pem["ca"])


def test_plain_text_to_a_tls_server(with_token):
    with pytest.raises(casi.CasiError, match="TLS"):
        assign(with_token, token=TOKEN, connect_timeout=0.2)


def test_mutual_tls(mutual, pem):
    proof = {"tls_cert": pem["client_cert"], "tls_key": pem["client_key"]}
    assert assign(mutual, tls_ca=pem["ca"], **proof).id == "0"


def test_mutual_tls_without_a_trusted_certificate(mutual, pem):
    stranger = {"tls_cert": pem["stranger_client_cert"], "tls_key": pem["stranger_client_key"]}
    for proof in ({}, stranger):
        with pytest.raises(casi.CasiError, match="TLS"):
            assign(mutual, tls_ca=pem["ca"], connect_timeout=0.2, **proof)


def test_a_client_follows_a_change_of_authority_without_a_failed_group(pem, tmp_path):
    def install(owner):
        for name in ("ca", "server_cert", "server_key"):
            shutil.copy(pem[owner + name], tmp_path / name)

    install("")
    with (
        CasiServer(
            "--tls-cert", tmp_path / "server_cert", "--tls-key", tmp_path / "server_key"
        ) as server,
        casi.Client(f"localhost:{server.port}", tls_ca=tmp_path / "ca") as client,
    ):
        client.assign(workload.group(0))
        server.stop()
        install("stranger_")
        server.start()
        assert client.assign(workload.group(1)).id == "1"


def test_a_key_that_is_not_the_certificates(pem):
    with pytest.raises(casi.InvalidInputError, match="cannot load the TLS certificate"):
        casi.Client("localhost:1", tls_cert=pem["client_cert"], tls_key=pem["server_key"])


@pytest.mark.parametrize("tls", [False, True])
def test_listening_beyond_loopback_without_a_check_on_callers_needs_insecure(pem, tls):
    flags = ["--host", "0.0.0.0", "--port", "0", "--no-metrics", *(tls_flags(pem) if tls else [])]
    ended = subprocess.run(
        [sys.executable, "-m", "casi_server", *flags], capture_output=True, text=True, timeout=60
    )
    assert ended.returncode != 0
    assert "--insecure" in ended.stderr
