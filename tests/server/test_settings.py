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
        (["--evaluator", "m:E", "--scorer", "m:S"], "NAME=SPEC"),
        (["--evaluator", "m:E", "--evaluator", "m:F"], "NAME=SPEC"),
        (["--scorer", "a=m:S", "--scorer", "b=m:S", "--scorer-settings", "{}"], "--per-evaluator"),
        (["--scorer", "a=m:S", "--per-evaluator", '{"b": {}}'], "has 'b'"),
        (["--scorer", "a=m:S", "--per-evaluator", '{"a": {"port": 1}}'], "--per-evaluator a port"),
        (["--evaluator", "builtin", "--evaluator", "m:E"], "NAME=SPEC"),
        (["--scorer", "a=m:S"], "give --default-evaluator"),
        (["--scorer", "a=m:S", "--default-evaluator", "b"], "one of a, builtin"),
        (["--scorer", "a=m:S", "--scorer", "m:S", "--default-evaluator", "a"], "NAME=SPEC"),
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


def test_evaluators_keep_their_own_flags():
    own = '{"big": {"batch_size": 8, "evaluator_settings": {"slots": 3}}}'
    specs = ["--scorer=rank=rerank:http://h/a?b=c,d", "--evaluator", "big=m:E", "--evaluator=m:F"]
    served = read_settings([*specs, "--repeats", "3", "--per-evaluator", own]).served
    assert [each[:3] for each in served] == [
        ("evaluator", None, "m:F"),
        ("scorer", "rank", "rerank:http://h/a?b=c,d"),
        ("evaluator", "big", "m:E"),
    ]
    flags = [(s.flags.batch_size, s.flags.repeats, s.flags.evaluator_settings) for s in served]
    assert flags == [(256, 3, {}), (256, 3, {}), (8, 3, {"slots": 3})]


@pytest.mark.parametrize("default", ["a", "b", "builtin"])
def test_the_default_evaluator_comes_first_whatever_the_order_of_the_flags(default):
    flags = ["--scorer", "b=m:S", "--evaluator", "a=m:E", "--default-evaluator", default]
    assert read_settings(flags).served[0].name == default


def test_the_variable_takes_one_evaluator_a_line(monkeypatch):
    monkeypatch.setenv("CASI_EVALUATOR", "old=m:E\n  new=grpc://h:1\n")
    assert [each[1:3] for each in read_settings(["--default-evaluator=old"]).served] == [
        ("old", "m:E"),
        ("new", "grpc://h:1"),
    ]


@pytest.mark.parametrize("taken", ["port", "metrics_port"])
def test_a_second_server_on_a_used_port_fails_to_start(server, taken):
    ports = {"port": 0, "metrics_port": 0, taken: getattr(server, taken)}
    flags = [f"--{name.replace('_', '-')}={port}" for name, port in ports.items()]
    command = [sys.executable, "-m", "casi_server", *flags]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert str(ports[taken]) in second.stderr.splitlines()[-1]
    assert "Traceback" not in second.stderr
