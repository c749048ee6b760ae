"""A real Prometheus on the shipped configuration, sped up and pointed at loopback."""

import json
import shutil
import string
import subprocess
import time
import urllib.parse
import urllib.request

import yaml

from harness.programs import DEPLOY
from harness.servers import Process, free_port, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/casi.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
GRAFANA_VARIABLES = {"__range": "1h", "__rate_interval": "30s"}
OWN_VARIABLES = {"job": "casi", "run": ".*", "evaluator": ".*", "window": "12s"}


def substituted(text, **chosen):
    """A query as Grafana would send it."""
    return string.Template(text).safe_substitute(GRAFANA_VARIABLES | OWN_VARIABLES | chosen)


class Prometheus(Process):
    def __init__(self, replicas):
        super().__init__()
        self.replicas = replicas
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

    def spending(self, title="Who spent what", by=("run", "evaluator"), at=None, **chosen):
        """The rows of one of the dashboard's tables: the calls, by the labels."""
        query = substituted(PANELS[title]["targets"][0]["expr"], **chosen)
        rows = self.api("query", query=query, time=at or time.time())["result"]
        return {tuple(map(row["metric"].get, by)): float(row["value"][1]) for row in rows}

    def rules(self):
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

    def raised(self):
        """The alerts whose conditions hold, whether or not their waiting time has passed."""
        return {alert["labels"]["alertname"] for alert in self.api("alerts")["alerts"]}

    def catch_up(self):
        """Waits until every replica is scraped, late enough to have reread its budgets."""
        scraped = f"count(timestamp(up) > {time.time() + 1} and up == 1)"
        wait_until(lambda: self.values(scraped) == {None: len(self.replicas)})
        time.sleep(1)  # the next step of a subquery
        return time.time()
