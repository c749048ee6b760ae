"""Servers of the scripted plug-ins, and what those were asked."""

import json
from pathlib import Path

from harness.servers import CasiServer

PLUGINS = Path(__file__).with_name("plugins.py")


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.settings = {"log": str(folder / "asked")}

    def server(self, name, *flags, kind="evaluator", server_type=CasiServer, **declare):
        settings = json.dumps(self.settings | declare)
        return server_type(f"--{kind}", f"{PLUGINS}:{name}", f"--{kind}-settings", settings, *flags)

    @property
    def batches(self):
        log = self.folder / "asked"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def asked(self):
        return [entry for batch in self.batches for entry in batch["asked"]]

    @property
    def queries(self):
        return [entry[0] for entry in self.asked]
