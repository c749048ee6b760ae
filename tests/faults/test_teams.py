"""The teams file, and tokens and certificates that are replaced while a server runs."""

import json
import queue
import subprocess
import sys
import time

import grpc
import pytest

import casi
from harness import workload
from harness.programs import CASI, output
from harness.servers import CasiServer

TEAMS = {"search": {"tokens": ["search-s3cret"]}, "ads": {"tokens": ["ads-s3cret"]}}
EXPIRY = "casi_certificate_expiry_timestamp_seconds"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("teams") / "teams.json"


@pytest.fixture(scope="module")
def running(file):
    file.write_text(json.dumps(TEAMS))
    tokens = {"CASI_TOKEN": "plain-s3cret", "CASI_BUDGET_TOKEN": "budget-s3cret"}
    with CasiServer("--teams", file, "--log-level=debug", env=tokens) as server:
        yield server


@pytest.fixture
def shared(running, file):
    file.write_text(json.dumps(TEAMS), "utf-8-sig")
    yield running
    assert "s3cret" not in running.log


def assign(server, **settings):
    with casi.Client(server.address, **settings) as client:
        return client.assign(workload.group(0))


def logged(server, event):
    lines = (json.loads(line) for line in server.log.splitlines() if line.startswith("{"))
    return [line for line in lines if line["event"] == event]


def test_one_name_is_another_run_for_each_team(shared):
    for token in ("search", "ads", "ads", "plain"):
        assign(shared, token=f"{token}-s3cret", run="same")
    runs = "search/same", "ads/same", "same"
    assert [shared.metric("casi_offsets_total", run=run) for run in runs] == [12, 24, 12]


def test_the_shared_token_cannot_name_a_teams_run_and_only_the_operator_changes_budgets(shared):
    with pytest.raises(casi.InvalidInputError, match="needs that team's token"):
        assign(shared, token="plain-s3cret", run="search/exp")
    assert assign(shared, token="budget-s3cret", run="search/exp").id == "0"
    with (
        casi.Client(shared.address, token="ads-s3cret") as client,
        pytest.raises(casi.CasiError, match="--budget-token"),
    ):
        client.set_budget(1)
    line = logged(shared, "token refused")[-1]
    assert (line["caller"], line["method"]) == ("team ads", "SetBudget")


def test_a_client_follows_its_token_file_and_the_log_says_whose_token_was_refused(
    shared, file, tmp_path
):
    (token := tmp_path / "token").write_text("ads-s3cret\r\n", "utf-8-sig")
    with casi.Client(shared.address, token_file=token) as client:
        client.assign(workload.group(0))
        file.write_text(json.dumps({"ads": {"tokens": ["new-s3cret"]}}))
        token.write_text("new-s3cret")
        assert client.assign(workload.group(1)).id == "1"
    for given, who in [("ads-s3cret", "team ads"), ("?", "an unknown token"), (None, "no token")]:
        with pytest.raises(casi.CasiError, match="token is missing or wrong"):
            assign(shared, token=given)
        line = logged(shared, "token refused")[-1]
        assert (line["caller"], "127.0.0.1" in line["peer"]) == (who, True)


def test_an_open_stream_does_not_outlast_its_token(shared, file):
    messages, message = queue.SimpleQueue(), workload.message([workload.encoded(workload.group(0))])
    with workload.channel(shared) as channel:
        metadata = [("authorization", "Bearer ads-s3cret")]
        replies = workload.raw_stream(channel)(iter(messages.get, None), 30, metadata)
        messages.put(message)
        assert next(replies).responses[0].HasField("result")
        file.write_text("{}")
        messages.put(message)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(replies)
        messages.put(None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Invalid JSON"),
        ('{"ads": {"tokens": ["ads-s3cret"', "Invalid JSON"),
        ('{"ads": {"tokens": "ads-s3cret"}}', "ads, tokens"),
        ('{"ads": {"tokens": ["s3cret with spaces"]}}', "no spaces"),
        ('{"ads": {"tokens": [], "cpa": 1}}', "ads, cpa"),
        ('{"ads": {"tokens": [], "cap": -1}}', "whole number"),
        ('{"a/b": {"tokens": []}}', "a/b"),
        ('{"ads": {"tokens": ["plain-s3cret"]}}', "CASI_TOKEN and team ads"),
    ],
)
def test_a_bad_file_is_named_in_the_log_and_leaves_the_teams_as_they_were(
    shared, file, text, words
):
    assign(shared, token="search-s3cret")
    file.write_text(text)
    assert assign(shared, token="search-s3cret").id == "0"
    assert words in logged(shared, "changed files ignored")[-1]["reason"]


def test_a_bad_file_stops_the_start(tmp_path):
    command = [sys.executable, "-m", "casi_server", "--teams", tmp_path / "missing.json"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "cannot read the teams" in ended.stderr) == (1, True)


def test_an_authority_is_replaced_under_mutual_tls_with_no_restart(tmp_path):
    def make(*flags):
        output(CASI, "certificates", "casi.example", "--out", tmp_path, *flags)

    def files(prefix=""):
        names = {"tls_ca": "ca.pem", "tls_cert": "client.pem", "tls_key": "client-key.pem"}
        return {setting: tmp_path / f"{prefix}{name}" for setting, name in names.items()}

    def days_left():
        return round((server.metric(EXPIRY, certificate="server") - time.time()) / 86400)

    make("--days=3")
    for old, current in zip(files("old-").values(), files().values(), strict=True):
        old.write_bytes(current.read_bytes())
    stale = files("old-") | {"tls_ca": tmp_path / "ca.pem", "connect_timeout": 0.1}
    flags = ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server-key.pem"]
    with (
        CasiServer(
            *flags, "--tls-client-ca", tmp_path / "ca.pem", "--max-connection-age=1"
        ) as server,
        casi.Client(server.address, **files()) as client,
    ):
        client.assign(workload.group(0))
        assert days_left() == 3
        make("--new-authority", "--days=90")
        assert days_left() == 90
        assert assign(server, **stale).id == client.assign(workload.group(0)).id
        make("--drop-old-authority")
        with pytest.raises(casi.CasiError, match="TLS"):
            assign(server, **stale)
        (tmp_path / "server-key.pem").write_text("half written")
        assert assign(server, **files()).id == client.assign(workload.group(0)).id
