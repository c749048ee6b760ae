"""Serves a Python plug-in through evaluator.proto."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc

from casi import limits
from casi.credentials import File, carries_token, check_token, is_exposed, server_credentials
from casi.errors import CasiError
from casi.evaluators import messages, packed
from casi.evaluators.answering import answer
from casi.evaluators.failures import explain
from casi.evaluators.host import Host
from casi.evaluators.loading import Plugin, load
from casi.processes import handling, start_module
from casi.v1 import evaluator_pb2 as pb
from casi.v1 import evaluator_pb2_grpc as pb_grpc

_GRACE_SECONDS = 25
_WAITING_BATCHES = 256  # each holds a thread, and Identify must still find one
_ACCEPTS = pb.Declaration(accepts_packed=True, max_request_bytes=2 * limits.MAX_MESSAGE_BYTES)
_OPTIONS = (
    ("grpc.max_receive_message_length", 2 * limits.MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
)


def serve(
    plugin: object,
    *,
    settings: Mapping[str, Any] | None = None,
    host: str = "127.0.0.1",
    port: int = 50061,
    concurrency: int = 1,
    token: str | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    tls_client_ca: File | None = None,
    insecure: bool = False,
) -> None:
    """Serves an evaluator or scorer for `casi-server --evaluator grpc://HOST:PORT`, until SIGTERM.

    `plugin` is a class or function that takes `settings` as keyword arguments, a name such as
    "module:name", an instance, or a function of a batch. It runs on the calling thread, and on
    `concurrency - 1` more.
    """
    if concurrency < 1:
        raise CasiError(f"concurrency must be at least 1, not {concurrency}")
    if is_exposed(host, tls_cert=tls_cert, token=token, client_ca=tls_client_ca) and not insecure:
        raise CasiError(
            f"listening on {host} needs TLS (tls_cert and tls_key) with a token or tls_client_ca. "
            "To go without, pass insecure=True"
        )
    if token is not None:
        check_token(token)
    tls = [file and os.fspath(file) for file in (tls_cert, tls_key, tls_client_ca)]
    server_credentials(*tls)  # a bad file is found before a model is loaded
    loaded = load(plugin, settings or {})
    host = f"[{host}]" if ":" in host else host
    orders = {"address": f"{host}:{port}", "concurrency": concurrency, "token": token, "tls": tls}
    with _gateway(orders) as (gateway, link, port):

        def stop(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)  # a second one ends a plug-in that hangs
            gateway.terminate()

        with handling([signal.SIGINT, signal.SIGTERM], stop):
            print(f"listening on grpc://{host}:{port}", file=sys.stderr, flush=True)
            Host(loaded, link).run(concurrency)
    if gateway.returncode:
        raise CasiError(f"the process that listened ended with status {gateway.returncode}")


@contextlib.contextmanager
def _gateway(
    orders: Mapping[str, Any],
) -> Iterator[tuple[subprocess.Popen[str], socket.socket, int]]:
    """The process that speaks gRPC, the link to it, and its port. It ends when the link closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        descriptor = theirs.fileno()
        process = start_module("casi_server.runners.gateway", [], os.environ, pass_fds=[descriptor])
    with process, ours:
        assert process.stdout is not None
        print(json.dumps({**orders, "descriptor": descriptor}), file=process.stdin, flush=True)
        if not (port := process.stdout.readline()):
            raise CasiError(f"cannot listen on {orders['address']}")
        yield process, ours, int(port)


class Service(pb_grpc.EvaluatorServiceServicer):
    """gRPC's threads unpack and pack batches, so that the plug-in's own never wait for that.

    `mark` is given a call's metadata just before the plug-in gets its batch, and just after.
    """

    def __init__(
        self,
        plugin: Plugin,
        concurrency: int,
        *,
        token: str | None = None,
        mark: Callable[[Mapping[str, Any]], object] = lambda _: None,
    ) -> None:
        self._plugin = plugin
        self._concurrency = concurrency
        self._token = token
        self._mark = mark
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threads = ThreadPoolExecutor(concurrency + _WAITING_BATCHES)
        self._server = grpc.server(threads, options=_OPTIONS)
        pb_grpc.add_EvaluatorServiceServicer_to_server(self, self._server)  # type: ignore[no-untyped-call]

    def listen(self, address: str, credentials: grpc.ServerCredentials | None = None) -> int:
        try:
            if credentials:
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise CasiError(f"cannot listen on {address}") from None
        self._server.start()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._on_signal)
        return port

    def run(self) -> None:
        """Works through batches until `stop`."""
        gc.freeze()  # and collect seldom, or each batch's lists of keys would be walked
        gc.set_threshold(20_000)
        sys.setswitchinterval(0.0005)  # or packing a reply could keep the plug-in waiting 5 ms
        for _ in range(self._concurrency - 1):
            threading.Thread(target=self._work, daemon=True).start()
        self._work()

    def stop(self) -> None:
        """Finishes the batches that were accepted."""
        self._server.stop(_GRACE_SECONDS).wait()
        for _ in range(self._concurrency):
            self._jobs.put(None)

    def Identify(self, request: pb.IdentifyRequest, context: Any) -> pb.IdentifyResponse:
        self._authorise(context)
        declaration = self._plugin.declaration
        declaration.MergeFrom(_ACCEPTS)
        return pb.IdentifyResponse(declaration=declaration)

    def Evaluate(self, request: pb.EvaluateRequest, context: Any) -> Any:
        batch = messages.read_calls(request)
        answers, declaration = self._run(batch, self._plugin.declaration.version, context)
        return messages.write_values(answers, declaration, batch)

    def Score(self, request: pb.ScoreRequest, context: Any) -> Any:
        batch = messages.read_calls(request)
        return messages.write_scores(*self._run(batch, self._plugin.declaration.version, context))

    def RunPacked(self, request: pb.RunPackedRequest, context: Any) -> Any:
        answers, declaration = self._run(packed.read_calls(request), request.version, context)
        declaration.MergeFrom(_ACCEPTS)
        return packed.write_answers(answers, declaration)

    def _run(self, batch: Any, version: str, context: Any) -> Any:
        self._authorise(context)
        try:
            return self._submit(batch, version, context)
        except BaseException as error:  # a plug-in's sys.exit() fails its batch, like any raise
            context.abort(grpc.StatusCode.UNKNOWN, explain(error))

    def _submit(self, batch: Any, version: str, context: Any) -> Any:
        answers: Future[Any] = Future()
        metadata = dict(context.invocation_metadata())

        def job() -> None:
            if answers.set_running_or_notify_cancel():
                self._mark(metadata)
                try:
                    answers.set_result(answer(self._plugin, batch, version))
                except BaseException as error:
                    answers.set_exception(error)
                self._mark(metadata)

        if not context.add_callback(answers.cancel):  # nobody is waiting any more
            answers.cancel()
        self._jobs.put(job)
        return answers.result()

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()

    def _on_signal(self, number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends a plug-in that hangs
        threading.Thread(target=self.stop, daemon=True).start()

    def _authorise(self, context: Any) -> None:
        if self._token and not carries_token(context.invocation_metadata(), self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
