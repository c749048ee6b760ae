import email.utils
import ssl
import time

import pytest
import trustme

from casi import CasiError
from casi.evaluators import TryLater, endpoint
from casi.evaluators.endpoint import Endpoint
from casi.plugins.loading import load
from harness.endpoints import MockEndpoint

KEY = "sk-made-up-0123456789"
OK = 200, {}


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("VENDOR_KEY", KEY)
    monkeypatch.setattr(endpoint, "_RETRY", endpoint._RETRY.new(backoff_factor=0))


def in_turn(*replies):
    remaining = iter(replies)
    return MockEndpoint(lambda _: next(remaining))


def post(url, count=1, **settings):
    return Endpoint(url, "/v1/rerank", **settings).post_all([{}] * count, dict)


@pytest.mark.parametrize(
    ("given", "called"),
    [
        ("", "/v1/rerank"),
        ("/v2/", "/v2/rerank"),
        ("/rerank", "/rerank"),
        ("/models/a/invoke?api-version=1", "/models/a/invoke?api-version=1"),
    ],
)
def test_a_url_may_name_the_host_the_api_or_the_route(given, called):
    with in_turn(OK) as mock:
        assert post(mock.url + given) == [{}]
    assert mock.seen[0].path == called


def test_only_a_key_that_is_named_is_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with in_turn(OK, OK) as mock:
        post(mock.url)
        post(mock.url, api_key_env="VENDOR_KEY")
    assert [each.headers["Authorization"] for each in mock.seen] == [None, f"Bearer {KEY}"]


def test_a_key_stays_off_a_plain_network(monkeypatch):
    monkeypatch.setattr(endpoint, "is_loopback", lambda _: False)
    monkeypatch.setenv("no_proxy", "*")
    with in_turn(OK) as mock:
        with pytest.raises(CasiError, match="unencrypted"):
            post(mock.url, api_key_env="VENDOR_KEY")
        assert not mock.seen
        assert post(mock.url, api_key_env="VENDOR_KEY", insecure=True) == [{}]


def test_loopback_goes_past_a_proxy_and_other_hosts_through_it(monkeypatch):
    with in_turn(OK) as proxy, in_turn(OK) as mock:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "example.invalid")
        post(mock.url)
        monkeypatch.setattr(endpoint, "is_loopback", lambda _: False)
        post(mock.url)
    assert [each.path for each in mock.seen + proxy.seen] == ["/v1/rerank", f"{mock.url}/v1/rerank"]


def test_tls_is_verified(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with MockEndpoint(lambda _: OK, tls=context) as mock:
        assert "CERTIFICATE_VERIFY_FAILED" in str(*post(mock.url, api_key_env="VENDOR_KEY"))
        assert not mock.seen
        assert post(mock.url, tls_ca=str(tmp_path / "ca.pem")) == [{}]


def test_a_redirect_is_not_followed():
    with in_turn(OK) as other, in_turn((307, {}, {"Location": other.url})) as mock:
        assert "final URL" in str(*post(mock.url, api_key_env="VENDOR_KEY"))
    assert not other.seen


@pytest.mark.parametrize("reply", [(400, {"error": f"bad {KEY}"}), (401, {"error": KEY[:12]})])
def test_an_echoed_key_stays_out_of_the_error(reply):
    with in_turn(reply) as mock:
        [error] = post(mock.url, api_key_env="VENDOR_KEY")
    assert str(reply[0]) in str(error)
    assert KEY[:8] not in str(error)


@pytest.mark.parametrize(
    ("url", "settings", "cause"),
    [
        (f"http://me:{KEY}@127.0.0.1", {}, "out of the URL"),
        (f"http://127.0.0.1/rerank?api_key={KEY}", {}, "out of the URL"),
        ("http://127.0.0.1", {"api_key_env": KEY}, "environment variable"),
        ("http://127.0.0.1", {"api_key": KEY}, "api_key"),
        ("127.0.0.1:8000", {}, "must start with http"),
        ("http://127.0.0.1", {"concurrency": 0}, "concurrency"),
    ],
)
def test_bad_settings_are_refused_without_the_key(url, settings, cause):
    with pytest.raises(CasiError, match=cause) as refusal:
        load(f"rerank:{url}", settings)
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize("kind", ["rerank", "judge"])
def test_the_identity_follows_the_model_and_not_the_key(kind, monkeypatch):
    def declared(**settings):
        return load(f"{kind}:http://127.0.0.1", {"model": "m"} | settings).declaration

    before = declared(api_key_env="VENDOR_KEY")
    monkeypatch.setenv("VENDOR_KEY", "rotated")
    assert declared(api_key_env="VENDOR_KEY") == declared(timeout=5) == before
    assert before not in (declared(model="n"), declared(version="2"), declared(request={"a": 1}))


def test_a_module_of_the_users_may_still_be_called_judge(tmp_path, monkeypatch):
    (tmp_path / "judge.py").write_text("class Mine:\n version = '1'\n def evaluate(s, p): ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert load("judge:Mine", {}).declaration.name == "Mine"


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {}, None),
        (429, {"Retry-After": "soon"}, None),
        (429, {"Retry-After": "30.5"}, 30.5),
        (429, {"Retry-After": "31", "retry-after-ms": "30250"}, 30.25),
        (503, {"Retry-After": "30"}, 30),
    ],
)
def test_one_refusal_turns_the_rest_away_unsent(status, headers, seconds):
    with in_turn(OK, (status, {}, headers)) as mock:
        first, refusal, *rest = post(mock.url, 5, concurrency=1)
    assert (first, refusal.retry_after, len(mock.seen)) == ({}, seconds, 2)
    assert all(isinstance(each, TryLater) for each in rest)


def test_retry_after_as_a_date_holds_for_later_batches():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    with in_turn((429, {}, {"Retry-After": date})) as mock:
        caller = Endpoint(mock.url, "/")
        waits = [caller.post_all([{}], dict)[0].retry_after for _ in range(2)]
    assert 50 < waits[1] <= waits[0] <= 100
    assert len(mock.seen) == 1


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([(429, {"error": {"code": "insufficient_quota"}})], "insufficient_quota"),
        ([(404, {"error": "no such model"})], "404.*no such model"),
        ([(500, {})] * 3, "500"),
        ([(503, {})], "503"),
        ([None] * 3, "no reply"),
        ([(200, b"<html>")], "cannot be read"),
    ],
)
def test_failures_name_their_cause(replies, cause):
    with in_turn(*replies) as mock, pytest.raises(CasiError, match=cause):
        raise post(mock.url)[0]
    assert len(mock.seen) == len(replies)


def test_a_passing_fault_is_retried():
    with in_turn(None, (500, {}), OK) as mock:
        assert post(mock.url) == [{}]


def test_a_slow_endpoint_times_out():
    with MockEndpoint(lambda _: time.sleep(1) or OK) as mock:
        assert "timed out" in str(*post(mock.url, timeout=0.05))


def test_a_restart_is_waited_out_but_not_for_ever(monkeypatch):
    with in_turn(OK, (503, {}), None, None, None, (502, {}), OK) as mock:
        caller = Endpoint(mock.url, "/")
        kinds = [type(caller.post_all([{}], dict)[0]) for _ in range(3)]
        monkeypatch.setattr(endpoint, "RESTART_SECONDS", 0)
        kinds += [type(caller.post_all([{}], dict)[0]) for _ in range(2)]
    assert kinds == [dict, TryLater, TryLater, CasiError, dict]
