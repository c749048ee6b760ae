import shutil

import pytest
from click.testing import CliRunner
from cryptography import x509

import casi
from casi.cli import main
from harness.servers import CasiServer
from tests.client.scripted import group


def make(folder, *hosts):
    return CliRunner().invoke(main, ["certificates", *hosts, "--out", str(folder)])


def test_renewed_certificates_serve_mutual_tls_to_callers_that_kept_the_first(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    assert make(new, "casi.example").exit_code == 0
    shutil.copytree(new, old)
    assert make(new, "casi.example", "127.0.0.2").exit_code == 0
    assert (old / "server.pem").read_bytes() != (new / "server.pem").read_bytes()
    flags = ["--tls-cert", new / "server.pem", "--tls-key", new / "server-key.pem"]
    proof = {"tls_cert": old / "client.pem", "tls_key": old / "client-key.pem"}
    with CasiServer(*flags, "--tls-client-ca", new / "ca.pem") as server:
        for host in ("localhost", "127.0.0.1"):
            with casi.Client(f"{host}:{server.port}", tls_ca=old / "ca.pem", **proof) as client:
                assert client.assign(group("served")).id == "served"


def test_loopback_is_covered_in_both_families(tmp_path):
    make(tmp_path, "casi.example")
    certificate = x509.load_pem_x509_certificate((tmp_path / "server.pem").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(each.value) for each in names] == ["casi.example", "localhost", "127.0.0.1", "::1"]


def test_only_the_owner_can_read_the_keys(tmp_path):
    make(tmp_path, "casi.example")
    assert [key.stat().st_mode & 0o777 for key in tmp_path.glob("*-key.pem")] == [0o600] * 3


@pytest.mark.parametrize("host", ["casi.example:50051", "https://casi.example", "", "caf\xe9"])
def test_what_is_not_a_host_is_refused(tmp_path, host):
    assert "with no port" in make(tmp_path, host).output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("files", [["ca.pem"], ["ca.pem", "ca-key.pem"]])
def test_another_authority_is_left_alone(tmp_path, files):
    for name in files:
        (tmp_path / name).write_text("theirs")
    ended = make(tmp_path, "casi.example")
    assert (ended.exit_code, str(tmp_path) in ended.output) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"] * len(files)
