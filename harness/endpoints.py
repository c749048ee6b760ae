"""Mock HTTP endpoints on loopback: a reranker, a judge, and rate limits to put before them."""

import collections
import json
import math
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def relevance(query, text):
    return zlib.crc32(f"{query} {text}".encode()) / 2**32


def reranker(request):
    """Best first, with the index of each document, as the vendors answer."""
    scores = [relevance(request["query"], text) for text in request["documents"]]
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.get("top_n")]
    return 200, {"results": [{"index": i, "relevance_score": scores[i]} for i in best]}


def chat(content, finish_reason="stop", **message):
    message = {"role": "assistant", "content": content, **message}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def judge(request):
    """A point for each passage that mentions a guest, up to ten."""
    return chat(json.dumps({"score": min(request["messages"][-1]["content"].count("guest"), 10)}))


class RateLimit:
    """Lets `rate` requests through in any one second, and answers the rest with 429.

    `header` is None, "seconds" (rounded up, as the standard has it) or "milliseconds".
    """

    def __init__(self, answer, rate, header="seconds", latency=0.0):
        self.answer, self.rate, self.header, self.latency = answer, rate, header, latency
        self.served, self.refused = [], 0
        self._recent = collections.deque()
        self._lock = threading.Lock()

    def __call__(self, request):
        with self._lock:
            if wait := self._wait(time.monotonic()):
                self.refused += 1
                headers = {
                    "seconds": {"Retry-After": math.ceil(wait)},
                    "milliseconds": {"retry-after-ms": math.ceil(1000 * wait)},
                }
                return 429, {"message": "too many requests"}, headers.get(self.header, {})
            self.served.append(request)
        time.sleep(self.latency)
        return self.answer(request)

    def allowed(self, seconds):
        """The most requests that any caller could have had served in this time."""
        return self.rate * math.ceil(seconds)

    def _wait(self, now):
        while self._recent and self._recent[0] <= now - 1:
            self._recent.popleft()
        if len(self._recent) >= self.rate:
            return self._recent[0] + 1 - now
        self._recent.append(now)
        return 0


class Bucket(RateLimit):
    """A token bucket, which holds `burst` requests and refills at `rate`."""

    def __init__(self, *arguments, burst, **more):
        super().__init__(*arguments, **more)
        self._slack, self._due = (burst - 1) / self.rate, 0.0

    def allowed(self, seconds):
        return 1 + self.rate * (seconds + self._slack)

    def _wait(self, now):
        if now < self._due - self._slack:
            return self._due - self._slack - now
        self._due = max(self._due, now) + 1 / self.rate
        return 0


class MockEndpoint(ThreadingHTTPServer):
    """`answer` maps a request's JSON to a status, a body and perhaps headers. None hangs up."""

    request_queue_size = 128

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer, self.seen = answer, []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A caller that gave up is no fault of the mock's."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=request))
        if (reply := self.server.answer(request)) is None:
            self.close_connection = True
            return
        status, body, *headers = reply
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
