"""A JSON endpoint over HTTP, as the reranker and the judge call it."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ConnectTimeoutError, InvalidHeader, ProxyError
from urllib3.util import Retry

from casi.errors import CasiError
from casi.plugins.protocols import LONGEST_WAIT_SECONDS, TryAgain, TryLater
from casi.plugins.redaction import redact
from casi.transport.credentials import check_token, is_loopback

CONNECTION_SETTINGS = (
    "api_key_env",
    "api_key_header",
    "concurrency",
    "insecure",
    "requests_per_second",
    "timeout",
    "tls_ca",
)
UNVERSIONED_TTL = 600  # seconds; the weights behind a URL can change with no sign
PATIENCE_SECONDS = 120.0  # with an endpoint that is away, or that refuses only its largest request

_MAX_REPLY_BYTES = 64 * 2**20
_LONGEST_PACING_SECONDS = 10.0  # a longer wait is left to the server, or the batch could time out
_API_ROOT = re.compile(r"/(v\d+\w*|api|openai)$")
_SECRET_NAME = re.compile(r"key|token|secret|password|sig|auth", re.IGNORECASE)
# Fields that casi can do without, and the words in which endpoints refuse a field.
_OPTIONAL_FIELDS = ("temperature", "top_n")
_UNSUPPORTED = re.compile(r"support|only|deprecat|unknown|not permitted", re.IGNORECASE)
_VLLM_TOO_LONG = re.compile(r"maximum context length is (\d+) tokens")

_logger = logging.getLogger(__name__)


class Endpoint:
    """Sends each request once. Only the server sends one again, so that it can count and charge it.

    `route` is the usual path, such as /v1/rerank. It completes a URL that names only the API.
    `request` holds the user's own fields, which are laid over each request. None removes a field.
    """

    def __init__(
        self,
        url: str,
        route: str,
        request: Mapping[str, Any] | None = None,
        *,
        api_key_env: str | None = None,
        api_key_header: str | None = None,
        insecure: bool = False,
        tls_ca: str | None = None,
        timeout: float = 60.0,
        concurrency: int = 16,
        requests_per_second: float | None = None,
    ) -> None:
        if not (timeout > 0 and isinstance(concurrency, int) and 1 <= concurrency <= 1024):
            raise CasiError("`timeout` must be above 0, and `concurrency` from 1 to 1,024")
        if requests_per_second is not None and not requests_per_second > 0:
            raise CasiError("`requests_per_second` must be above 0")
        self.concurrency = concurrency
        self._url = _complete(url, route)
        self._fields = dict(request or {})
        self._key = _read_key(api_key_env)
        self._timeout = timeout
        local = is_loopback(urlsplit(self._url).hostname or "")
        if self._key and not (local or insecure is True or self._url.startswith("https:")):
            raise CasiError(
                "the key would travel unencrypted. Use https://, or accept that with the setting "
                '"insecure": true'
            )
        self._session = _session(self._url, concurrency, tls_ca, use_proxy=not local)
        if self._key:
            value = self._key if api_key_header else f"Bearer {self._key}"
            self._session.headers[api_key_header or "Authorization"] = value
        self._threads = ThreadPoolExecutor(concurrency, "casi-http")
        self._gate = _Gate(concurrency, 1 / requests_per_second if requests_per_second else 0.0)
        self._away_since = math.inf
        self._largest_served = 0
        """In bytes, and 0 until the endpoint has worked."""
        self._oversized_since: dict[int, float] = {}
        """By their hashes, when requests that are larger than that were first refused."""

    def post_all(self, bodies: Sequence[Mapping[str, Any]], reply: Any) -> list[Any]:
        """Each request's `reply`, or its exception. After one is turned away, no more are sent."""
        begun = time.monotonic()

        def post(body: Mapping[str, Any]) -> Any:
            try:
                with self._gate.turn(begun):
                    return msgspec.json.decode(self._post(body), type=reply)
            except (msgspec.DecodeError, UnicodeError) as error:
                kind = CasiError if isinstance(error, msgspec.ValidationError) else TryAgain
                return kind(f"the endpoint's reply cannot be read: {self.quote(str(error))}")
            except (CasiError, TryLater) as error:
                return error

        return list(self._threads.map(post, bodies))

    def quote(self, text: str) -> str:
        """The start of some text from the endpoint, which may have echoed the key."""
        return " ".join(redact(text, [self._key or ""])[:2000].split())[:300]

    def _post(self, body: Mapping[str, Any]) -> bytes:
        body = {name: each for name, each in {**body, **self._fields}.items() if each is not None}
        request, begun = msgspec.json.encode(body), time.monotonic()
        try:
            with self._session.post(
                self._url,
                request,
                timeout=(min(self._timeout, 10), self._timeout),
                allow_redirects=False,  # they could take the texts and the key anywhere
                stream=True,
            ) as response:
                content = _content(response)
        except requests.RequestException as error:
            raise self._no_reply(error) from None
        if response.status_code != 200:
            raise self._refusal(response, content.decode(errors="replace"), body, begun)
        self._largest_served = max(self._largest_served, len(request))
        self._away_since = math.inf
        return content

    def _no_reply(self, error: requests.RequestException) -> Exception:
        cause = getattr(error.args[0] if error.args else None, "reason", error)
        words = f"no reply from the endpoint: {self.quote(str(cause))}"
        if isinstance(cause, ConnectTimeoutError | ProxyError):  # also when it is refused
            return self._while_away(words)
        if isinstance(error, requests.exceptions.SSLError) and not self._largest_served:
            return CasiError(words)
        return TryAgain(words)

    def _refusal(
        self, response: requests.Response, text: str, body: Mapping[str, Any], begun: float
    ) -> Exception:
        status, wait = response.status_code, _retry_after(response.headers)
        if status in (401, 403):  # such a reply may quote part of the key
            text = "it refused the key" if self._key else "name its key's variable in `api_key_env`"
        elif response.is_redirect:
            text = "redirects are not followed; give the final URL"
        words = f"the endpoint answered {status}: {self.quote(text)}"
        if status == 429 or (status in (503, 529) and wait):
            return self._rate_limit(msgspec.json.encode(body), text, words, wait)
        if status in (502, 503, 529):
            # A proxy may have passed on what was sent before the endpoint was seen to be away.
            was_passed_on = status == 502 and begun < self._away_since
            away = self._while_away(words)
            return TryAgain(words) if was_passed_on else away
        if status in (400, 422) and self._adapt(body, text):
            return TryLater(0, words)
        return TryAgain(words) if status == 408 or status >= 500 else CasiError(words)

    def _rate_limit(self, request: bytes, text: str, words: str, wait: float | None) -> Exception:
        """Vendors also answer 429 to an empty account, and to a request over a minute's tokens."""
        # DashScope's ordinary throttle has the code of OpenAI's empty account, but its own link.
        is_empty = "insufficient_quota" in text and "#token-limit" not in text
        # To a request that is too large, Azure says to retry in a day.
        if is_empty or "Request too large" in text or (wait or 0) > LONGEST_WAIT_SECONDS:
            return CasiError(words)
        now = time.monotonic()
        if len(request) <= self._largest_served:
            self._oversized_since.clear()  # size is not the reason, then
        elif now - self._oversized_since.setdefault(hash(request), now) > PATIENCE_SECONDS:
            return CasiError(f"{words}. It has served no request as large")
        elif len(request) > 2 * self._largest_served > 0:
            return TryLater(wait or None, words, alone=True)
        self._gate.close(wait or 0)
        return TryLater(wait, words)

    def _while_away(self, words: str) -> Exception:
        """A restart is waited out. A wrong URL, which never worked, is reported at once."""
        self._away_since = min(self._away_since, time.monotonic())
        patient = self._largest_served and time.monotonic() - self._away_since < PATIENCE_SECONDS
        return TryLater(None, words) if patient else CasiError(words)

    def _adapt(self, refused: Mapping[str, Any], text: str) -> bool:
        """Changes later requests as a refusal asks, if it can. The user's own fields stand."""
        changes: dict[str, Any] = {}
        if _UNSUPPORTED.search(text):
            changes = {name: None for name in _OPTIONAL_FIELDS if name in text}
        if "documents" in refused and (too_long := _VLLM_TOO_LONG.search(text)):
            changes["truncate_prompt_tokens"] = int(too_long[1])  # as other vendors do unasked
        if new := {name: changes[name] for name in changes.keys() - self._fields.keys()}:
            _logger.warning("After a refusal, requests have %s, which may change the scores", new)
        self._fields = changes | self._fields
        return any(refused.get(name) != self._fields[name] for name in changes)


class _Gate:
    """Keeps requests `gap` seconds apart. A refusal halves how many go at once, and answers add."""

    def __init__(self, most: int, gap: float) -> None:
        self._most = self._allowed = most
        self._gap = gap
        self._open = 0
        self._next_start = self._closed_until = -math.inf
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def turn(self, begun: float) -> Iterator[None]:
        """For a request of a batch that began then. It is turned away if the gate has closed."""
        with self._changed:
            while True:
                now = time.monotonic()
                if begun <= self._closed_until:
                    raise TryLater(self._closed_until - now)
                if self._next_start > max(now, begun + _LONGEST_PACING_SECONDS):
                    raise TryLater(self._next_start - now, "`requests_per_second` holds them back")
                if now >= self._next_start and self._open < self._allowed:
                    break
                self._changed.wait(self._next_start - now if now < self._next_start else None)
            self._next_start, self._open = now + self._gap, self._open + 1
        try:
            yield
            self._allowed = min(self._allowed + 1, self._most)
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify_all()

    def close(self, seconds: float) -> None:
        """Turns away the batches that are under way, and those that begin in this time."""
        with self._changed:
            if time.monotonic() > self._closed_until:  # or it was sent with the one that closed it
                self._allowed = max(self._allowed // 2, 1)
            self._closed_until = max(self._closed_until, time.monotonic() + seconds)


def _complete(url: str, route: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise CasiError("the URL must start with http:// or https://, and name a host")
    if "@" in parts.netloc or any(_SECRET_NAME.search(name) for name, _ in parse_qsl(parts.query)):
        raise CasiError("keep keys out of the URL: name a variable in the setting `api_key_env`")
    path = parts.path.rstrip("/")
    if not path:
        parts = parts._replace(path=route)
    elif _API_ROOT.search(path):
        parts = parts._replace(path=path + route.removeprefix("/v1"))
    # As requests will read it, so that the host that is checked is the host that is called.
    return str(requests.Request("POST", parts.geturl()).prepare().url)


def _read_key(variable: str | None) -> str | None:
    """No variable is read unless it is named, so one vendor's key never goes to another."""
    if variable is None:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        # The name is not repeated, in case it is the key itself.
        raise CasiError("`api_key_env` must name an environment variable that holds the key")
    check_token(key)
    return key


def _session(url: str, size: int, tls_ca: str | None, *, use_proxy: bool) -> requests.Session:
    session = requests.Session()
    usual = session.merge_environment_settings(url, {}, None, tls_ca, None)
    session.trust_env = False  # or .netrc would replace the key
    session.verify = usual["verify"]
    session.proxies = usual["proxies"] if use_proxy else {}
    session.headers["Content-Type"] = "application/json"
    session.mount(url, HTTPAdapter(pool_maxsize=size))
    return session


def _content(response: requests.Response) -> bytes:
    content = bytearray()
    for block in response.iter_content(2**16):
        content += block
        if len(content) > _MAX_REPLY_BYTES:
            raise CasiError(f"the endpoint's reply is over {_MAX_REPLY_BYTES:,} bytes")
    return bytes(content)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The standard gives whole seconds or a date. Vendors add fractions, and milliseconds."""
    readers: list[Callable[[], float]] = [
        lambda: float(headers["Retry-After-Ms"]) / 1000,
        lambda: float(headers["Retry-After"]),
        lambda: Retry().parse_retry_after(headers["Retry-After"]),
    ]
    for read in readers:
        with contextlib.suppress(KeyError, ValueError, OverflowError, InvalidHeader):
            return read()
    return None
