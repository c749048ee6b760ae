import email.utils
import re
import ssl
import threading
import time

import pytest
import trustme

from casi import CasiError
from casi.evaluators import TryAgain, TryLater, endpoint
from casi.evaluators.endpoint import Endpoint
from casi.plugins.loading import load
from harness.endpoints import MockEndpoint

KEY = "sk-made-up-0123456789"
OK = 200, {}


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("VENDOR_KEY", KEY)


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
    with in_turn(OK, OK, OK) as mock:
        post(mock.url)
        post(mock.url, api_key_env="VENDOR_KEY")
        post(mock.url, api_key_env="VENDOR_KEY", api_key_header="api-key")  # as Azure wants it
    sent = [(each.headers["Authorization"], each.headers["api-key"]) for each in mock.seen]
    assert sent == [(None, None), (f"Bearer {KEY}", None), (None, KEY)]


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
    assert (before.cache_ttl_seconds, declared(version="2").cache_ttl_seconds) == (600, 0)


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
    with in_turn(OK, (status, {"error": "slow down"}, headers)) as mock:
        first, refusal, *rest = post(mock.url, 5, concurrency=1)
    assert (first, refusal.retry_after, len(mock.seen)) == ({}, seconds, 2)
    assert "slow down" in refusal.reason
    assert all(isinstance(each, TryLater) and not each.alone for each in [refusal, *rest])


def test_retry_after_as_a_date_holds_for_later_batches():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    with in_turn((429, {}, {"Retry-After": date})) as mock:
        caller = Endpoint(mock.url, "/")
        waits = [caller.post_all([{}], dict)[0].retry_after for _ in range(2)]
    assert 50 < waits[1] <= waits[0] <= 100
    assert len(mock.seen) == 1


def quota(link):
    message = f"You exceeded your current quota, please check your plan. See {link}"
    return 429, {"error": {"message": message, "code": "insufficient_quota"}}


OUTCOMES = {
    "OpenAI's empty account": (quota("error-codes/api-errors"), CasiError, "insufficient_quota"),
    "DashScope's throttle": (quota("error-code#token-limit"), TryLater, "token-limit"),
    "OpenAI's oversized request": (
        (429, {"error": {"message": "Request too large for gpt-4o: Limit 30000"}}),
        CasiError,
        "Limit 30000",
    ),
    "Azure's oversized request": (
        (429, {"error": {"message": "exceeded token rate limit"}}, {"Retry-After": 86400}),
        CasiError,
        "token rate limit",
    ),
    "a wrong model": ((404, {"error": "no such model"}), CasiError, "404.*no such model"),
    "never there": ((503, {}), CasiError, "503"),
    "another kind of reply": ((200, []), CasiError, "cannot be read"),
    "an error": ((500, {}), TryAgain, "500"),
    "a proxy's time-out": ((504, {}), TryAgain, "504"),
    "a hang-up": (None, TryAgain, "no reply"),
    "half a reply": ((200, b'{"resu'), TryAgain, "cannot be read"),
    "half a body": (
        (200, b"{", {"Content-Length": 9, "Connection": "close"}),
        TryAgain,
        "no reply",
    ),
}


@pytest.mark.parametrize(("reply", "kind", "cause"), OUTCOMES.values(), ids=OUTCOMES)
def test_a_request_is_sent_once_and_its_outcome_names_the_cause(reply, kind, cause):
    with MockEndpoint(lambda _: reply) as mock:
        [outcome] = post(mock.url)
    assert (type(outcome), len(mock.seen)) == (kind, 1)
    assert re.search(cause, str(outcome))


def test_a_request_that_timed_out_may_have_been_served():
    done = threading.Event()
    with MockEndpoint(lambda _: done.wait(60) and OK) as mock:
        [outcome] = post(mock.url, timeout=0.05)
        done.set()
    assert isinstance(outcome, TryAgain)
    assert "timed out" in str(outcome)


def test_a_restart_is_waited_out_but_not_for_ever(monkeypatch):
    closing = {"Connection": "close"}
    with in_turn(OK, (502, {}), (502, {}), (503, {}, closing)) as mock:
        caller = Endpoint(mock.url, "/")
        kinds = [type(caller.post_all([{}], dict)[0]) for _ in range(4)]
    kinds.append(type(caller.post_all([{}], dict)[0]))
    monkeypatch.setattr(endpoint, "PATIENCE_SECONDS", 0)
    kinds.append(type(caller.post_all([{}], dict)[0]))
    assert kinds == [dict, TryAgain, TryLater, TryLater, TryLater, CasiError]


def test_a_request_that_is_refused_for_its_size_waits_alone_and_not_for_ever(monkeypatch):
    small, large = {"text": "a"}, {"text": "a" * 100}
    refusal = 429, {"error": "over the limit"}, {"Retry-After": 30}
    with MockEndpoint(lambda body: OK if body == small else refusal) as mock:
        caller = Endpoint(mock.url, "/", concurrency=1)
        before, refused, after = caller.post_all([small, large, small], dict)
        assert (before, refused.alone, refused.retry_after, after) == ({}, True, 30, {})
        monkeypatch.setattr(endpoint, "PATIENCE_SECONDS", 0)
        with pytest.raises(CasiError, match=r"over the limit.*no request as large"):
            raise caller.post_all([large], dict)[0]


def test_requests_are_spaced_and_a_long_wait_is_left_to_the_server():
    with MockEndpoint(lambda _: OK) as mock:
        outcomes = post(mock.url, 2, requests_per_second=0.01)
    [refusal] = [each for each in outcomes if each != {}]
    assert 50 < refusal.retry_after <= 100
    assert len(mock.seen) == 1
