"""The program that runs a plug-in for the server, which starts it in processes.py.

It reads its orders from standard input, as JSON. On its report pipe it writes one line of JSON once
it has loaded (null, or why it could not). Then it writes a batch's number twice: as the plug-in
starts on it, and as it ends. A pipe still holds those lines after a crash.
"""

from __future__ import annotations

import json
import os
import sys

from casi.errors import CasiError
from casi.evaluators.loading import load
from casi.evaluators.serving import Service

BATCH_HEADER = "casi-batch"


def main() -> None:
    orders = json.load(sys.stdin)
    os.set_inheritable(orders["reports"], False)

    def report(line: str) -> None:
        os.write(orders["reports"], f"{line}\n".encode())

    try:
        plugin = load(orders["spec"], orders["settings"], orders["kind"])
        service = Service(plugin, orders["concurrency"], mark=lambda m: report(m[BATCH_HEADER]))
        service.listen(orders["address"])
    except CasiError as error:
        report(json.dumps(str(error)))
        return
    report("null")
    service.run()


if __name__ == "__main__":
    main()
