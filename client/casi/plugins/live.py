"""Runs an object or a function of this process as a plug-in of a private server."""

from __future__ import annotations

import asyncio
import dataclasses
import socket
import threading
from collections.abc import Mapping
from typing import Any

from casi.plugins.host import Host
from casi.plugins.loading import Kind, load


def start(
    target: object,
    settings: Mapping[str, Any],
    kind: Kind,
    *,
    name: str,
    concurrency: int,
    loop: asyncio.AbstractEventLoop | None,
) -> socket.socket:
    """The server's end of the link. The plug-in's threads end once it is closed everywhere."""
    plugin = dataclasses.replace(load(target, settings, kind), loop=loop)
    plugin.as_loaded.revision += name  # two objects of one class may answer differently
    plugin.as_loaded.version_changes = True
    ours, theirs = socket.socketpair()
    host = Host(plugin, ours)
    threading.Thread(target=host.run, args=[concurrency], name="casi-plug-in", daemon=True).start()
    return theirs
