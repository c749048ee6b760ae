"""Every panel and alert, against a real Prometheus that scrapes two loaded replicas."""

import itertools
import json
import math
import re
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml

import casi
from harness.programs import CASI, DEPLOY, ROOT, output
from harness.prometheus import DASHBOARD, OWN_VARIABLES, PANELS, Prometheus, substituted
from harness.servers import CasiServer, RedisServer, wait_until

RULE_GROUPS = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
RULES = {rule.get("alert") or rule["record"]: rule for g in RULE_GROUPS for rule in g["rules"]}

PACE_SECONDS = int(OWN_VARIABLES["window"].removesuffix("s"))
BUDGETS = {"search/steady": 1_000_000, "search/tight": 500, "ads/brief": 1000}
STEADY, TIGHT, BRIEF = BUDGETS
FREE, FAILING = "ads/free", "ads/failing"
ROLLOUTS, ACTIONS = 4, 2
OPERATOR = "operator-only-for-this-test"


def token(team):
    return f"{team}-only-for-this-test"


def make_group(seed, query="shoes", **options):
    rng = np.random.default_rng(seed)
    scores, values = rng.random((2, 12))

    def action():
        found = rng.choice(12, 4, replace=False)
        return casi.Action("", keys=found, rank_scores=scores[found], values=values[found])

    # As with an agent, the reward is not the rollout's value.
    rollouts = [
        casi.Rollout([action() for _ in range(ACTIONS)], advantage, reward=-1)
        for advantage in rng.normal(size=ROLLOUTS)
    ]
    return casi.Group(rollouts, query=query, options=casi.Options(**options))


class Site:
    """Two replicas, their Redis and Prometheus, and the clients' own account of what they sent."""

    def __init__(self, running, folder):
        output(CASI, "certificates", "localhost", "--out", folder)
        teams = {team: {"tokens": [token(team)]} for team in ("search", "ads")}
        (folder / "teams.json").write_text(json.dumps(teams))
        self.ca = folder / "ca.pem"
        self.redis = running.enter_context(RedisServer())
        flags = ["--redis-url", self.redis.url, "--backend", "pr_rerun"]
        flags += ["--teams", folder / "teams.json", "--budget-token", OPERATOR]
        flags += ["--tls-cert", folder / "server.pem", "--tls-key", folder / "server-key.pem"]
        for name in ("main", "trial"):
            flags += ["--evaluator", f"{name}={Path(__file__).with_name('auction.py')}:Auction"]
        flags += ["--default-evaluator", "main"]
        self.replicas = [running.enter_context(CasiServer(*flags)) for _ in range(2)]
        self.prometheus = running.enter_context(Prometheus(self.replicas))

        def client(replica, team, run):
            client = casi.Client(replica.address, run=run, token=token(team), tls_ca=self.ca)
            return running.enter_context(client)

        self.clients = {
            run: [client(replica, *run.split("/")) for replica in self.replicas]
            for run in [*BUDGETS, FREE, FAILING]
        }
        self.seeds = itertools.count()
        self.calls, self.needed, self.spent = Counter(), Counter(), Counter()
        self.steady_spending = []
        self.prometheus.catch_up()

    def budget(self, *arguments):
        command = [CASI, "budget", *arguments, "--json", "--token", OPERATOR, "--tls-ca", self.ca]
        return json.loads(output(*command, "--server", self.replicas[0].address))

    def send(self, run, evaluator="main"):
        """Sends a new group to one replica, and again to the other, which finds it cached."""
        seed = next(self.seeds)
        for client in self.clients[run][:: 1 if seed % 3 else -1]:
            calls = client.assign(make_group(seed, evaluator=evaluator)).evaluator_calls
            self.calls[run] += calls
            self.spent[run, evaluator] += calls
            self.needed[run] += ROLLOUTS * (2**ACTIONS - 1)

    def load(self):
        for run, total in BUDGETS.items():
            self.budget("set", run, total)
        # One run is over before its first scrape, and a replica is stopped before the next.
        for _ in range(5):
            self.send(BRIEF)
            self.send(FREE)
        assert self.replicas[0].stop() == 0
        self.replicas[0].start()
        for _ in range(15):  # past the old counts, so that no counter is seen to fall
            self.send(FREE)
            self.send(FREE, "trial")
        self.restarted_at = self.prometheus.catch_up()
        self.spent_before = self.spent.copy()
        self.replicas[1].stop(signal.SIGKILL)
        self.replicas[1].start()
        for _ in range(40):
            self.send(FREE)

        end = time.time() + PACE_SECONDS + 4
        while time.time() < end:
            self.send(STEADY)
            self.steady_spending.append((time.time(), self.calls[STEADY]))
            failing = make_group(next(self.seeds), query="fail", evaluator="trial")
            with pytest.raises(casi.EvaluatorError):
                self.clients[FAILING][0].assign(failing)
            time.sleep(0.05)
        self.busy_at = time.time()
        with pytest.raises(casi.BudgetError):  # noqa: PT012
            while True:
                self.send(TIGHT)
        self.idle_at = self.prometheus.catch_up()

    def panel(self, title, at=None, target=0, **chosen):
        query = substituted(PANELS[title]["targets"][target]["expr"], **chosen)
        return self.prometheus.values(query, "run", at or self.idle_at)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as running:
        site = Site(running, tmp_path_factory.mktemp("site"))
        site.load()
        yield site


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_the_panel_returns_numbers_that_its_legend_tells_apart(site, title):
    span = {"start": site.busy_at - 5, "end": site.idle_at, "step": 1}
    for target in PANELS[title]["targets"]:
        query = substituted(target["expr"])
        series = site.prometheus.api("query_range", query=query, **span)["result"]
        assert any(math.isfinite(float(v)) for each in series for _, v in each["values"]), query
        labels = re.findall(r"{{(\w+)}}", target["legendFormat"])
        if target.get("format") == "table":
            labels = PANELS[title]["transformations"][0]["options"]["indexByName"].keys() - {
                "Value"
            }
        assert len({tuple(each["metric"][x] for x in labels) for each in series}) == len(series)


def test_the_variables_offer_the_job_and_every_run(site):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            match = {"match[]": substituted(series)}
            offered[label] = set(site.prometheus.api(f"label/{label}/values", **match))
    assert offered["job"] == {"casi"}
    assert offered["run"] >= set(BUDGETS)
    assert offered["evaluator"] >= {"main", "trial"}
    assert set(site.panel("Calls left", run=f"({TIGHT}|{BRIEF})")) == {TIGHT, BRIEF}


@pytest.mark.parametrize("run", BUDGETS)
def test_the_budget_panels_agree_with_casi_budget_show(site, run):
    shown = site.budget("show", run)
    assert shown["spent"] == site.calls[run] > 0
    reporting = site.prometheus.values(f'casi_budget_remaining_calls{{run="{run}"}}', "instance")
    assert len(reporting) == 2
    assert site.panel("Calls left")[run] == shown["remaining"]
    assert site.panel("Budget left")[run] == shown["remaining"] / shown["total"]
    assert site.panel("Budgets", target=0)[run] == shown["total"]
    assert site.panel("Budgets", target=1)[run] == shown["spent"]


def test_the_pace_and_the_time_left_match_what_the_clients_spent(site):
    recent = [point for point in site.steady_spending if point[0] > site.busy_at - PACE_SECONDS]
    pace = np.polyfit(*(np.array(recent) - recent[0]).T, 1)[0]
    left = BUDGETS[STEADY] - site.calls[STEADY]
    assert site.panel("Calls an hour", site.busy_at)[STEADY] == pytest.approx(3600 * pace, 0.2)
    assert site.panel("Runs out in", site.busy_at)[STEADY] == pytest.approx(left / pace, 0.2)
    assert site.panel("Calls an hour")[BRIEF] == 0
    assert site.panel("Runs out in")[BRIEF] == math.inf


def test_who_spent_what_is_exact_over_short_runs_replicas_and_restarts(site):
    shown = site.prometheus.spending(at=site.idle_at)
    failed = shown.pop((FAILING, "trial"))
    assert shown == site.spent
    assert failed == sum(each.metric("casi_evaluator_failures_total") for each in site.replicas)
    by_team = site.prometheus.spending("Calls by team", ("team", "evaluator"), site.idle_at)
    assert by_team == {
        ("search", "main"): site.calls[STEADY] + site.calls[TIGHT],
        ("ads", "main"): site.calls[BRIEF] + site.spent[FREE, "main"],
        ("ads", "trial"): site.spent[FREE, "trial"] + failed,
    }


def test_who_spent_what_counts_only_the_time_range(site):
    since = f"{round(1000 * (site.idle_at - site.restarted_at))}ms"
    shown = site.prometheus.spending(at=site.idle_at, __range=since)
    del shown[FAILING, "trial"]
    assert shown == site.spent - site.spent_before


@pytest.mark.parametrize("run", [*BUDGETS, FREE])
def test_the_savings_are_exact_over_short_runs_and_restarts(site, run):
    saved = site.needed[run] - site.calls[run]
    assert site.panel("Calls saved")[run] == saved
    assert site.panel("Share saved")[run] == saved / site.needed[run]


@pytest.mark.parametrize("name", RULES)
def test_every_selector_of_the_rule_finds_series(site, name):
    # A misspelt metric or label would pass promtool, and then never fire.
    selectors = re.findall(r"\b(?:casi[_:]|run:|up\b)[\w:]*(?:{.*?})?", RULES[name]["expr"])
    assert selectors
    for selector in selectors:
        assert site.prometheus.values(selector, at=site.idle_at), selector
    (evaluated,) = [rule for rule in site.prometheus.rules() if rule["name"] == name]
    assert evaluated["health"] == "ok"


def test_panels_and_alerts_tell_the_evaluators_apart(site):
    def shown(title, **chosen):
        query = substituted(PANELS[title]["targets"][0]["expr"], **chosen)
        busy = f"sum by (evaluator) (({query}) > 0)"
        return site.prometheus.values(busy, "evaluator", site.busy_at).keys()

    for title in ("Calls by backend and evaluator", "Evaluator time"):
        assert shown(title) == {"main", "trial"}
        assert shown(title, evaluator="main") == {"main"}
    assert shown("Evaluator failures") == {"trial"}
    alerts = site.prometheus.values('ALERTS{alertname="CasiEvaluatorFailing"}', "evaluator")
    assert alerts.keys() == {"trial"}


def test_the_alerts_follow_real_faults(site):
    """This one breaks the site, so it comes last."""

    def raised():  # the advantages are random, so agreement is near the alert's threshold
        return site.prometheus.raised() - {"CasiAgreementLow"}

    budgets = {"CasiBudgetLow", "CasiBudgetRunningOut", "CasiBudgetExhausted"}
    exhausted = site.prometheus.values('ALERTS{alertname="CasiBudgetExhausted"}', "run")
    assert exhausted.keys() == {TIGHT}
    from_the_load = budgets | {"CasiEvaluatorFailing", "CasiGroupsFailing"}
    assert site.replicas[0].metric("casi_reward_mismatches_total") > 0  # which raise none
    wait_until(lambda: raised() == from_the_load)
    site.redis.stop(signal.SIGKILL)
    wait_until(lambda: raised() - from_the_load == {"CasiRedisDown", "CasiRedisErrors"})
    site.redis.start()
    wait_until(lambda: raised() - from_the_load == {"CasiBudgetRestored", "CasiRedisErrors"})
    for replica in site.replicas:
        replica.stop()
    wait_until(lambda: "CasiDown" in raised())


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    output("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    output("promtool", "check", "config", DEPLOY / "prometheus/local.yml")
    output("promtool", "test", "rules", DEPLOY / "prometheus/rules_test.yml")


def test_every_alert_has_a_test_and_a_remedy():
    alerts = {name for name, rule in RULES.items() if "alert" in rule}
    tests = yaml.safe_load((DEPLOY / "prometheus/rules_test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == alerts
    assert {case["alertname"] for case in cases if "exp_alerts" not in case} == alerts
    assert set(re.findall(r"`(Casi\w+)`", (ROOT / "docs/monitoring.md").read_text())) == alerts


def test_the_dashboard_is_what_its_script_prints():
    assert json.loads(output(sys.executable, DEPLOY / "grafana/dashboard.py")) == DASHBOARD
