import subprocess
import sys

import pytest

import casi
from casi_server.settings import read_settings


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--port", "70000"], "--port"),
        (["--top-k", "0"], "top_k"),
        (["--backend", "rerank"], "pr_filter, pr_rerun"),
        (["--host", "0.0.0.0"], "--insecure"),
        (["--host", "0.0.0.0", "--token", "t"], "needs TLS"),
        (["--host", "::", "--tls-cert", "c", "--tls-key", "k"], "--insecure"),
        (["--evaluator", "m:E", "--top-k", "5"], "--top-k is for the built-in"),
        (["--evaluator", "m:E", "--scorer", "m:S"], "--scorer is for the built-in"),
        (["--scorer-settings", '{"a": 1}'], "needs --scorer"),
        (["--evaluator", "m:E", "--evaluator-settings", "{oops"], "evaluator.settings"),
    ],
)
def test_bad_flags_are_named(arguments, words):
    with pytest.raises(casi.InvalidInputError, match=words):
        read_settings(arguments)


@pytest.mark.parametrize(
    "guard",
    [
        ["--insecure"],
        ["--tls-cert", "c", "--token", "t"],
        ["--tls-cert", "c", "--tls-client-ca", "ca"],
    ],
)
def test_a_guard_allows_any_host(guard):
    assert read_settings(["--host", "0.0.0.0", *guard]).host == "0.0.0.0"


def test_settings_keep_their_json_types():
    given = '{"slots": 3, "name": "a, b=c", "weights": [0.5, null], "on": true}'
    settings = read_settings(["--evaluator", "m:E", "--evaluator-settings", given])
    expected = {"slots": 3, "name": "a, b=c", "weights": [0.5, None], "on": True}
    assert settings.evaluator_settings == expected


@pytest.mark.parametrize("taken", ["port", "metrics_port"])
def test_a_second_server_on_a_used_port_fails_to_start(server, taken):
    ports = {"port": 0, "metrics_port": 0, taken: getattr(server, taken)}
    flags = [f"--{name.replace('_', '-')}={port}" for name, port in ports.items()]
    command = [sys.executable, "-m", "casi_server", *flags]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert str(ports[taken]) in second.stderr.splitlines()[-1]
    assert "Traceback" not in second.stderr
