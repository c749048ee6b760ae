"""A JSON endpoint over HTTP, as the reranker and the judge call it."""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

import msgspec
import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from casi.errors import CasiError
from casi.evaluators.throttle import Throttle
from casi.plugins.protocols import TryLater
from casi.plugins.redaction import redact
from casi.transport.credentials import check_token, is_loopback

Reply = TypeVar("Reply")

CONNECTION_SETTINGS = (
    "api_key_env",
    "concurrency",
    "insecure",
    "requests_per_second",
    "timeout",
    "tls_ca",
)
RESTART_SECONDS = 120.0  # an endpoint that has worked may be away this long before groups fail

_MAX_REPLY_BYTES = 64 * 2**20
_AWAY = {502, 503, 529}
# A 429 is never retried here. The server waits, for all groups at once, and charges nothing.
_RETRY = Retry(
    total=2,
    backoff_factor=0.5,
    allowed_methods=["POST"],
    status_forcelist=[408, 500, 504],
    respect_retry_after_header=False,
    raise_on_status=False,
)
_API_ROOT = re.compile(r"/(v\d+\w*|api|openai)$")
_SECRET_NAME = re.compile(r"key|token|secret|password|sig|auth", re.IGNORECASE)


class Endpoint:
    """`route` is the usual path, such as /v1/rerank. It completes a URL that names only the API."""

    def __init__(
        self,
        url: str,
        route: str,
        *,
        api_key_env: str | None = None,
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
            self._session.headers["Authorization"] = f"Bearer {self._key}"
        self._threads = ThreadPoolExecutor(concurrency, "casi-http")
        self._throttle = Throttle(concurrency, requests_per_second)
        self._away_since = math.inf
        self._has_worked = False

    def post_all(
        self, bodies: Sequence[Mapping[str, Any]], reply: type[Reply]
    ) -> list[Reply | Exception]:
        """Each request's reply, or what went wrong. After one is turned away, no more are sent."""
        refusals, begun = self._throttle.refusals, time.monotonic()

        def post(body: Mapping[str, Any]) -> Reply | Exception:
            try:
                with self._throttle.turn(refusals, begun):
                    return msgspec.json.decode(self._post(body), type=reply)
            except (msgspec.DecodeError, UnicodeError) as error:
                return CasiError(f"the endpoint's reply cannot be read: {self.quote(str(error))}")
            except (CasiError, TryLater) as error:
                return error

        return list(self._threads.map(post, bodies))

    def quote(self, text: str) -> str:
        """The start of some text from the endpoint, which may have echoed the key."""
        return " ".join(redact(text, [self._key or ""])[:2000].split())[:300]

    def _post(self, body: Mapping[str, Any]) -> bytes:
        try:
            with self._session.post(
                self._url,
                msgspec.json.encode(body),
                timeout=(min(self._timeout, 10), self._timeout),
                allow_redirects=False,  # they could take the texts and the key anywhere
                stream=True,
            ) as response:
                content = _content(response)
        except requests.RequestException as error:
            cause = getattr(error.args[0] if error.args else None, "reason", error)
            failure = CasiError(f"no reply from the endpoint: {self.quote(str(cause))}")
            # A request that timed out was worked on, and may be what the endpoint cannot do.
            lasting = isinstance(error, requests.exceptions.SSLError) or "Read timed" in str(cause)
            raise (failure if lasting else self._while_away(failure)) from None
        if response.status_code != 200:
            raise self._refusal(response, content.decode(errors="replace"))
        self._has_worked, self._away_since = True, math.inf
        return content

    def _refusal(self, response: requests.Response, text: str) -> Exception:
        status, wait = response.status_code, _retry_after(response.headers)
        # OpenAI answers an empty account with a 429 too, and no wait will fill it.
        if (status == 429 and "insufficient_quota" not in text) or (status in _AWAY and wait):
            return TryLater(wait)
        if status in (401, 403):  # such a reply may quote part of the key
            text = "it refused the key" if self._key else "name its key's variable in `api_key_env`"
        elif response.is_redirect:
            text = "redirects are not followed; give the final URL"
        failure = CasiError(f"the endpoint answered {status}: {self.quote(text)}")
        return self._while_away(failure) if status in _AWAY else failure

    def _while_away(self, failure: CasiError) -> Exception:
        """A restart is waited out. A wrong URL, which never worked, is reported at once."""
        self._away_since = min(self._away_since, time.monotonic())
        patient = self._has_worked and time.monotonic() - self._away_since < RESTART_SECONDS
        return TryLater() if patient else failure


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
    session.mount(url, HTTPAdapter(pool_maxsize=size, max_retries=_RETRY))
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
        lambda: _RETRY.parse_retry_after(headers["Retry-After"]),
    ]
    for read in readers:
        with contextlib.suppress(KeyError, ValueError, OverflowError, InvalidHeader):
            return read()
    return None


def with_extras(body: Mapping[str, Any], extras: Mapping[str, Any] | None) -> dict[str, Any]:
    """A request with the user's own fields laid over it. None removes a field."""
    return {name: value for name, value in {**body, **(extras or {})}.items() if value is not None}
