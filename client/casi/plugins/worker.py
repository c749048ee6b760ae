"""The program that runs a plug-in for the server.

It reads its orders from standard input, as JSON, and ends when the server closes their socket.
"""

from __future__ import annotations

import gc
import json
import socket
import sys

from casi.errors import CasiError
from casi.plugins.host import HEADER, Frame, Host
from casi.plugins.loading import load


def main() -> None:
    orders = json.load(sys.stdin)
    link = socket.socket(fileno=orders["descriptor"])
    link.set_inheritable(False)
    try:
        plugin = load(orders["spec"], orders["settings"], orders["kind"])
    except CasiError as error:
        cause = str(error).encode(errors="replace")
        link.sendall(HEADER.pack(Frame.FAILED, 0, len(cause)) + cause)  # to the first request
        return
    gc.freeze()  # or every full collection would walk all the modules
    Host(plugin, link).run(orders["concurrency"])


if __name__ == "__main__":
    main()
