"""Starts casi's own processes from a user's, and keeps them out of whatever that one forks."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import grpc

_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"

_private: weakref.WeakSet[socket.socket | IO[Any]] = weakref.WeakSet()
_replaced_handlers: dict[int, Any] = {}
_forking = threading.local()


def start_module(
    module: str, arguments: Sequence[str], environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[str]:
    """Runs `python -m`, with pipes for input and output. The input closes if this process ends."""
    process = subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        # So that it can import whatever this process can.
        env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,  # a Ctrl-C that this process survives must not stop it
        **options,
    )
    assert process.stdin is not None
    close_in_forks(process.stdin)
    return process


@functools.cache
def start_grpc() -> None:
    """Starts gRPC without its fork handlers, which now and then abort a child that never uses it.

    gRPC reads the variable once, so this does nothing if it has been started already.
    """
    if _FORK_SUPPORT not in os.environ:
        os.environ[_FORK_SUPPORT] = "0"
        try:
            grpc.insecure_channel("127.0.0.1:0").close()  # it never connects
        finally:
            del os.environ[_FORK_SUPPORT]


def close_in_forks(end: socket.socket | IO[Any]) -> None:
    """Or a pool's worker that outlives this process would keep the other end waiting."""
    _watch_forks()
    _private.add(end)


@contextlib.contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handles these signals for a time, in this process and not in those that it forks."""
    _watch_forks()
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for number in numbers:
            _replaced_handlers[number] = signal.signal(number, handler) or signal.SIG_DFL
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    while _replaced_handlers:
        signal.signal(*_replaced_handlers.popitem())


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_hold_signals, after_in_parent=_release, after_in_child=_in_child)


def _hold_signals() -> None:
    """A child that is ended at once must not get the signal while it still has our handler."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced_handlers))


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for end in list(_private):
        with contextlib.suppress(OSError):
            end.close()
    _restore_handlers()
    _release()
