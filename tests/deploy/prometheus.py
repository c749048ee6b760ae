"""A real Prometheus on the shipped configuration, sped up and pointed at loopback."""

import json
import shutil
import subprocess
import time
import urllib.parse
import urllib.request

import yaml

from harness.programs import DEPLOY
from harness.servers import Process, free_port, wait_until


class Prometheus(Process):
    def __init__(self, replicas):
        super().__init__()
        self.address = f"127.0.0.1:{free_port()}"
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        (job,) = config["scrape_configs"]
        del job["dns_sd_configs"]
        targets = [f"127.0.0.1:{replica.metrics_port}" for replica in replicas]
        job["static_configs"] = [{"targets": targets}]
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(DEPLOY / "prometheus/rules.yml", self.folder)

    def spawn(self, **streams):
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = ["prometheus", *flags, f"--web.listen-address={self.address}"]
        return subprocess.Popen(command, cwd=self.folder, **streams)

    def is_ready(self):
        return "ready to receive web requests" in self.log

    def api(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url) as page:
            return json.load(page)["data"]

    def values(self, query, label=None, at=None):
        """The query's values, by one of their labels."""
        series = self.api("query", query=query, time=at or time.time())["result"]
        return {each["metric"].get(label): float(each["value"][1]) for each in series}

    def rules(self):
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

    def raised(self):
        """The alerts whose conditions hold, whether or not their waiting time has passed."""
        return {alert["labels"]["alertname"] for alert in self.api("alerts")["alerts"]}

    def catch_up(self):
        """Waits until both replicas are scraped, late enough to have reread their budgets."""
        since = time.time() + 1
        wait_until(lambda: self.values(f"count(timestamp(up) > {since} and up == 1)") == {None: 2})
        time.sleep(1)  # the next step of a subquery
        return time.time()
