"""A private server in a child process, and the live plug-ins that this process runs for it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import secrets
import socket
import subprocess
import threading
import weakref
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Final

from casi.errors import CasiError, InvalidInputError
from casi.plugins.processes import start_module

_FLAGS = ["--host=127.0.0.1", "--port=0", "--no-metrics", "--stop-on-stdin-close"]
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
        with contextlib.ExitStack() as stack:  # only the server keeps its ends of the links
            links = [stack.enter_context(link) for link in _start_live_plugins(given, loop)]
            process = start_module(
                "casi_server",
                [*_FLAGS, *_arguments(given)],
                _environment(given),
                stderr=subprocess.STDOUT,
                pass_fds=[link.fileno() for link in links],
            )
        self.has_live_plugins = bool(links)
        self.stop = weakref.finalize(self, _stop, process, os.getpid())
        port: Future[int] = Future()
        self.ending: Future[str] = Future()
        """How it ended, with its last output."""
        threading.Thread(
            target=_read_output, args=(process, port, self.ending), daemon=True
        ).start()
        try:
            self.address = f"127.0.0.1:{port.result()}"
        except BaseException:
            self.stop()
            raise


def _start_live_plugins(
    flags: dict[str, Any], loop: AbstractEventLoop | None
) -> Iterator[socket.socket]:
    """Rewrites the flags with a spec for each live plug-in, and yields the socket that it names."""
    per_evaluator = {name: dict(own) for name, own in flags.get("per_evaluator", {}).items()}
    for kind in [kind for kind in _KINDS if kind in flags]:
        targets = dict(flags[kind]) if isinstance(flags[kind], Mapping) else {"": flags[kind]}
        for name, target in targets.items():
            if not (isinstance(name, str) and re.fullmatch(r"[\w.@+-]*", name)):
                raise InvalidInputError(f"a name has only letters, digits and _.@+-, not {name!r}")
            if not isinstance(target, str):
                from casi.plugins import live  # here, to keep `import casi` quick

                own = per_evaluator.get(name, {})
                shared = flags.pop(f"{kind}_settings", {}) if len(targets) == 1 else {}
                settings = own.pop(f"{kind}_settings", shared)
                threads = (flags | own).get("evaluator_concurrency") or 1
                link = live.start(target, settings, kind, name=name, concurrency=threads, loop=loop)
                targets[name] = f"live:{link.fileno()}"
                yield link
        specs = [f"{name}={spec}" if name else spec for name, spec in targets.items()]
        flags[kind] = "\n".join(specs)
    if per_evaluator:
        flags["per_evaluator"] = per_evaluator


def _text(value: object) -> str:
    return json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)


def _arguments(flags: Mapping[str, Any]) -> list[str]:
    return [_argument(name.replace("_", "-"), flags[name]) for name in flags if name not in _SECRET]


def _argument(flag: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _environment(flags: Mapping[str, Any]) -> dict[str, str]:
    return {
        **{name: text for name, text in os.environ.items() if not name.upper().startswith("CASI_")},
        **{f"CASI_{name.upper()}": _text(flags[name]) for name in _SECRET & flags.keys()},
    }


def _read_output(process: subprocess.Popen[str], port: Future[int], ending: Future[str]) -> None:
    """Reads to the end, so that the server never blocks on a full pipe."""
    assert process.stdout is not None
    last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
    with process.stdout as lines:
        for line in lines:
            _log.debug("%s", line.rstrip())
            if not line.startswith(_USAGE):
                last_lines.append(line[:_LINE_LENGTH_KEPT])
            if not port.done() and '"listening"' in line:
                port.set_result(json.loads(line)["port"])
                last_lines.clear()
    words = f"ended with status {process.wait()}\n{''.join(last_lines)}".strip()
    if not port.done():
        port.set_exception(CasiError(f"the private server did not start: it {words}"))
    ending.set_result(f"the private server {words}")


def _stop(process: subprocess.Popen[str], owner: int) -> None:
    if os.getpid() != owner:  # a forked worker must leave its parent's server alone
        return
    assert process.stdin is not None
    with process.stdin:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
