"""An evaluator that writes a line for each call."""

import json


class Counting:
    version = "1"

    def __init__(self, log):
        self._log = log

    def evaluate(self, pools):
        with open(self._log, "ab", buffering=0) as log:
            log.write("".join(json.dumps([p.query, p.keys]) + "\n" for p in pools).encode())
        return [float(sum(pool.values[:2])) for pool in pools]
