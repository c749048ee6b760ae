"""A private server in a child process, and the live plug-ins that this process runs for it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import re
import secrets
import signal
import socket
import subprocess
import threading
import weakref
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Final

from casi.errors import CasiError, InvalidInputError
from casi.plugins.processes import start_module

if TYPE_CHECKING:
    from casi.plugins.live import LivePlugin

_FLAGS = ["--host=127.0.0.1", "--no-metrics", "--stop-on-stdin-close"]
# Passed as variables, because other users can read a command line. The rest are passed as flags,
# because the server refuses an unknown flag but cannot refuse an unknown variable.
_SECRET = {
    "token",
    "budget_token",
    "redis_url",
    "evaluator_token",
    "evaluator_settings",
    "scorer_settings",
    "per_evaluator",
}
_KINDS: Final = ("evaluator", "scorer")
_STOP_SECONDS = 5
_USAGE = ("usage:", " " * 16)  # the list of all flags, which would bury the one that is wrong
_LINES_KEPT = 20
_LINE_LENGTH_KEPT = 2000

_log = logging.getLogger(__name__)


class LocalServer:
    """Lives until `stop`, until it is collected, or until this process ends in any way."""

    def __init__(self, flags: Mapping[str, Any], loop: AbstractEventLoop | None = None) -> None:
        """`loop` is where live plug-ins that are async should run."""
        self.token = secrets.token_urlsafe()
        given = {name: value for name, value in flags.items() if value is not None}
        given["token"] = self.token
        live = dict(_load_live_plugins(given, loop))
        self.has_live_plugins = bool(live)
        supervisor = _Supervisor(given, live)
        self.stop = weakref.finalize(self, supervisor.stop)
        self.ending = supervisor.ending
        try:
            if isinstance(port := supervisor.starts.get(), CasiError):
                raise port
        except BaseException:
            self.stop()
            raise
        self.address = f"127.0.0.1:{port}"


class _Supervisor:
    """Starts the server again, on the same port, whenever it ends after it began to listen."""

    def __init__(self, flags: dict[str, Any], live: Mapping[tuple[str, str], LivePlugin]) -> None:
        self.starts: queue.SimpleQueue[int | CasiError] = queue.SimpleQueue()
        self.ending: Future[str] = Future()
        """Why it could not be started."""
        self._flags, self._live = flags, live
        self._environment, self._folder = _environment(flags), os.getcwd()
        self._process: subprocess.Popen[str] | None = None
        self._is_stopping = False
        self._owner = os.getpid()
        self._thread = threading.Thread(target=self._run, name="casi server", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if os.getpid() != self._owner:  # a forked worker must leave its parent's server alone
            return
        self._is_stopping = True
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._process:
                self._process.send_signal(number)
            if threading.current_thread() is not self._thread:
                self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        port: int | None = 0
        while port is not None and not self._is_stopping:
            try:
                with self._start(port) as process:
                    port, words = self._follow(process)
            except (OSError, TypeError, ValueError) as error:
                port, words = None, f"could not be run: {error}"
            if port is None:
                self.ending.set_result(why := f"the private server did not start: it {words}")
                self.starts.put(CasiError(why))
            elif not self._is_stopping:
                _log.warning("casi is starting its private server again, which %s", words)

    def _start(self, port: int) -> subprocess.Popen[str]:
        with contextlib.ExitStack() as stack:  # only the server keeps its ends of the links
            links = {at: stack.enter_context(each.connect()) for at, each in self._live.items()}
            self._process = start_module(
                "casi_server",
                [*_FLAGS, f"--port={port}", *_arguments(self._flags, links)],
                self._environment,
                stderr=subprocess.STDOUT,
                pass_fds=[link.fileno() for link in links.values()],
                cwd=self._folder,
            )
        if self._is_stopping:
            self._process.terminate()
        return self._process

    def _follow(self, process: subprocess.Popen[str]) -> tuple[int | None, str]:
        """The port that it listened on, and how it ended. Its output must be read to the end."""
        port, last_lines = None, deque[str](maxlen=_LINES_KEPT)
        for line in process.stdout or ():
            _log.debug("%s", line.rstrip())
            if not line.startswith(_USAGE):
                last_lines.append(line[:_LINE_LENGTH_KEPT])
            if port is None and (port := _listening_port(line)):
                self.starts.put(port)
                last_lines.clear()
        return port, f"ended with status {process.wait()}\n{''.join(last_lines)}".strip()


def _listening_port(line: str) -> int | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if (logged := json.loads(line))["event"] == "listening":
            return int(logged["port"])
    return None


def _load_live_plugins(
    flags: dict[str, Any], loop: AbstractEventLoop | None
) -> Iterator[tuple[tuple[str, str], LivePlugin]]:
    """Yields each by its kind and name. Leaves each kind's flag as a mapping by name."""
    per_evaluator = {name: dict(own) for name, own in flags.get("per_evaluator", {}).items()}
    for kind in [kind for kind in _KINDS if kind in flags]:
        targets = dict(flags[kind]) if isinstance(flags[kind], Mapping) else {"": flags[kind]}
        flags[kind] = targets
        for name, target in targets.items():
            if not (isinstance(name, str) and re.fullmatch(r"[\w.@+-]*", name)):
                raise InvalidInputError(f"a name has only letters, digits and _.@+-, not {name!r}")
            if not isinstance(target, str):
                from casi.plugins.live import LivePlugin  # here, to keep `import casi` quick

                own = per_evaluator.get(name, {})
                shared = flags.pop(f"{kind}_settings", {}) if len(targets) == 1 else {}
                settings = own.pop(f"{kind}_settings", shared)
                threads = (flags | own).get("evaluator_concurrency") or 1
                yield (
                    (kind, name),
                    LivePlugin(target, settings, kind, name=name, concurrency=threads, loop=loop),
                )
    if per_evaluator:
        flags["per_evaluator"] = per_evaluator
    # No other job uses this server, so the order in which they were given may decide.
    if (names := [name for kind in flags if kind in _KINDS for name in flags[kind]]) and all(names):
        flags.setdefault("default_evaluator", names[0])


def _text(value: object) -> str:
    return json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)


def _arguments(
    flags: Mapping[str, Any], links: Mapping[tuple[str, str], socket.socket]
) -> Iterator[str]:
    for flag, value in flags.items():
        if flag in _KINDS:
            for name, target in value.items():
                spec = f"live:{links[flag, name].fileno()}" if (flag, name) in links else target
                yield _argument(flag, f"{name}={spec}" if name else spec)
        elif flag not in _SECRET:
            yield _argument(flag.replace("_", "-"), value)


def _argument(flag: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _environment(flags: Mapping[str, Any]) -> dict[str, str]:
    return {
        **{name: text for name, text in os.environ.items() if not name.upper().startswith("CASI_")},
        **{f"CASI_{name.upper()}": _text(flags[name]) for name in _SECRET & flags.keys()},
    }
