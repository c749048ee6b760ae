"""Runs a plug-in for a server at the other end of a socket: in a worker, or in a user's process.

There is no gRPC here, whose threads and fork handlers would harm a plug-in that forks. Each frame
is a header, then a body. A reply carries the number of its request, and replies may overtake.

Run as a program, with the socket's descriptor as its argument, this is the worker.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import json
import os
import queue
import socket
import struct
import sys
import threading
import time

from casi.errors import CasiError
from casi.plugins import packed
from casi.plugins.answering import answer
from casi.plugins.loading import Plugin, load
from casi.plugins.processes import close_in_forks
from casi.v1 import evaluator_pb2 as pb

HEADER = struct.Struct("<BQQ")
"""A frame's kind, its number, and the size of its body."""


class Frame(enum.IntEnum):
    LOAD = enum.auto()
    """A worker's first: the arguments of `load`, and the concurrency, in JSON.

    The reply lists the secrets among the settings.
    """
    IDENTIFY = enum.auto()
    """Asks for the Declaration, and does not wait for any batch."""
    RUN = enum.auto()
    """A RunPackedRequest."""
    STARTED = enum.auto()
    """The plug-in has the batch, so that a crash or a hang from here on may be its doing."""
    REPLY = enum.auto()
    FAILED = enum.auto()
    """In place of a reply, the cause in UTF-8."""


class Host:
    def __init__(self, plugin: Plugin, link: socket.socket) -> None:
        self._plugin = plugin
        self._link = link
        link.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._sending = threading.Lock()
        self._batches: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        self._closed = False
        self._process = os.getpid()
        close_in_forks(link)

    def run(self, concurrency: int) -> None:
        """Works on the calling thread and on `concurrency - 1` more, until the link closes."""
        for task in [self._receive] + [self._work] * (concurrency - 1):
            threading.Thread(target=task, name="casi-plug-in", daemon=True).start()
        with self._link:
            self._work()

    def _receive(self) -> None:
        with contextlib.suppress(OSError):  # the link has closed
            while True:
                kind, number, body = _read_frame(self._link)
                if kind == Frame.IDENTIFY:
                    self._reply(number, None)
                else:
                    self._batches.put((number, body))
        self._closed = True
        self._batches.put(None)

    def _work(self) -> None:
        with contextlib.suppress(OSError):
            while (batch := self._batches.get()) and not self._closed:
                self._send(Frame.STARTED, batch[0], b"")
                self._reply(*batch)
        self._batches.put(None)

    def _reply(self, number: int, request: bytes | None) -> None:
        try:
            reply = self._plugin.identify() if request is None else self._answer(request)
        except BaseException as error:  # a plug-in's sys.exit() fails its batch, like any raise
            if os.getpid() != self._process:  # but it is how a child that it forked ends
                raise
            self._send(Frame.FAILED, number, self._plugin.explain(error).encode())
        else:
            self._send(Frame.REPLY, number, reply.SerializeToString())

    def _answer(self, body: bytes) -> pb.RunPackedResponse:
        request = pb.RunPackedRequest.FromString(body)
        begun, batch = time.monotonic(), packed.read_calls(request)
        response = packed.write_answers(*answer(self._plugin, batch, request.version))
        response.seconds = time.monotonic() - begun
        return response

    def _send(self, kind: Frame, number: int, body: bytes) -> None:
        with self._sending:
            self._link.sendall(frame(kind, number, body))


def frame(kind: Frame, number: int, body: bytes) -> bytes:
    return HEADER.pack(kind, number, len(body)) + body


def _read_frame(link: socket.socket) -> tuple[int, int, bytes]:
    kind, number, size = HEADER.unpack(_read(link, HEADER.size))
    return kind, number, _read(link, size)


def _read(link: socket.socket, size: int) -> bytes:
    """In one system call where it can, since each one means a wait for the GIL."""
    parts = []
    while size:
        parts.append(link.recv(size, socket.MSG_WAITALL))
        if not parts[-1]:
            raise ConnectionError
        size -= len(parts[-1])
    return b"".join(parts)


def _be_a_worker(link: socket.socket) -> None:
    link.set_inheritable(False)
    _, number, body = _read_frame(link)
    spec, settings, kind, concurrency = json.loads(body)
    try:
        plugin = load(spec, settings, kind)
    except CasiError as error:
        link.sendall(frame(Frame.FAILED, number, str(error).encode(errors="replace")))
        return
    gc.freeze()  # or every full collection would walk all the modules
    host = Host(plugin, link)
    link.sendall(frame(Frame.REPLY, number, json.dumps(plugin.secrets).encode()))
    host.run(concurrency)


if __name__ == "__main__":
    _be_a_worker(socket.socket(fileno=int(sys.argv[1])))
