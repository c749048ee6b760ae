"""Runs an object or a function of this process as a plug-in of a private server."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Mapping
from typing import Any

from casi.plugins.host import Host
from casi.plugins.loading import Kind, load


class LivePlugin:
    """Loaded once, for any number of servers in turn."""

    def __init__(
        self,
        target: object,
        settings: Mapping[str, Any],
        kind: Kind,
        *,
        name: str,
        concurrency: int,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._concurrency = concurrency
        self._plugin = plugin = load(target, settings, kind)
        plugin.loop = loop
        plugin.declaration.revision += name  # two objects of one class may answer differently
        plugin.declaration.version_changes = True

    def connect(self) -> socket.socket:
        """The server's end of a new link, whose threads end once that is closed everywhere."""
        ours, theirs = socket.socketpair()
        run = Host(self._plugin, ours).run
        threading.Thread(
            target=run, args=[self._concurrency], name="casi-plug-in", daemon=True
        ).start()
        return theirs
