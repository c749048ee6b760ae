"""Three teams stream through nginx while a token and the certificates are replaced."""

import contextlib
import itertools
import json
import shutil
import signal
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import casi
from harness import workload
from harness.programs import CASI, output
from harness.prometheus import Prometheus
from harness.proxies import Nginx
from harness.servers import CasiServer, RedisServer, wait_until

EVALUATORS = {"search": "ranker", "ads": "auction", "shop": "ranker"}  # by team
CAP = 10**7
WINDOW = 32


@dataclass
class Sharing:
    sent: int
    served: int
    """Results that came in their group's place, with the values that the group must have."""
    refused: dict[str, bool]
    """By what was attempted."""
    panel: dict[tuple[str, str], float]
    """The dashboard's calls, by run and evaluator."""
    counted: dict[tuple[str, str], int]
    """The same, as the evaluators counted them."""


class Deployment:
    """Redis, two replicas and nginx, with the files that an operator would replace."""

    def __init__(self, stack):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.made, self.live = self.folder / "made", self.folder / "live"
        self.teams = {team: {"tokens": [f"{team}-first"], "cap": CAP} for team in EVALUATORS}
        self.write_teams()
        for team in EVALUATORS:
            (self.folder / team).write_text(f"{team}-first\n")
        self.make_certificates()
        shutil.copytree(self.made, self.live)
        shutil.copy(self.made / "ca.pem", self.folder / "old-ca.pem")

        names = sorted({*EVALUATORS.values()})
        own = {name: {"evaluator_settings": {"log": f"{self.folder / name}.log"}} for name in names}
        flags = [f"--evaluator={name}={workload.__file__}:Counting" for name in names]
        flags += ["--default-evaluator=builtin", "--per-evaluator", json.dumps(own)]
        flags += ["--teams", self.folder / "teams.json", "--max-connection-age", 2]
        flags += ["--tls-cert", self.live / "server.pem", "--tls-key", self.live / "server-key.pem"]
        flags += ["--redis-url", stack.enter_context(RedisServer()).url]
        self.replicas = [stack.enter_context(CasiServer(*flags)) for _ in range(2)]
        ports = [replica.port for replica in self.replicas]
        self.nginx = stack.enter_context(Nginx([*ports, ports[0]], self.live, reloadable=True))

    def client(self, team, run="exp", **settings):
        given = {"token_file": self.folder / team, "tls_ca": self.live / "ca.pem", **settings}
        return casi.Client(self.nginx.address, run=run, timeout=60, window=WINDOW, **given)

    def write_teams(self):
        (self.folder / "teams.json").write_text(json.dumps(self.teams))

    def make_certificates(self, *flags):
        output(CASI, "certificates", "casi.example", "--out", self.made, *flags)

    def install(self, *names):
        for name in names:
            shutil.copy(self.made / name, self.live)
        self.nginx.process.send_signal(signal.SIGHUP)

    def rotate(self):
        """Yields after each of the operator's steps."""
        for tokens in (["search-first", "search-second"], ["search-second"]):
            self.teams["search"]["tokens"] = tokens
            self.write_teams()
            (self.folder / "search").write_text("search-second\n")
            yield
        self.make_certificates("--new-authority")
        yield self.install("ca.pem")
        yield self.install("server.pem", "server-key.pem")
        self.make_certificates("--drop-old-authority")
        yield self.install("ca.pem")

    def counted(self):
        calls = Counter()
        for log in self.folder.glob("*.log"):
            calls.update((run, log.stem) for run in log.read_text().split())
        return dict(calls)


def group_of(team, run, seed):
    group = workload.group(seed, (2, 2, 3), evaluator=EVALUATORS[team])
    return replace(group, query=f"{team}/{run}")


def is_right(result, group):
    found = [
        {k: v for a in r.actions for k, v in zip(a.keys, a.values, strict=True)}
        for r in group.rollouts
    ]
    values = zip(result.rollouts, found, strict=True)
    return result.id == group.id and all(abs(r.value - sum(f.values())) < 1e-9 for r, f in values)


def shared_run(least_groups):
    with contextlib.ExitStack() as stack:
        deployment = Deployment(stack)
        prometheus = stack.enter_context(Prometheus(deployment.replicas))
        seeds, rotated, verdicts = itertools.count(), threading.Event(), {t: [] for t in EVALUATORS}
        sent = []

        def stream(team):
            wanted = itertools.takewhile(lambda n: n < least_groups or not rotated.is_set(), seeds)
            noted = (sent.append(seed) or group_of(team, "exp", seed) for seed in wanted)
            groups, again = itertools.tee(noted)
            with deployment.client(team) as client:
                for result, group in zip(client.stream(groups), again, strict=True):
                    verdicts[team].append(is_right(result, group))

        def await_every_team():
            goals = [len(each) + 2 * WINDOW for each in verdicts.values()]
            for done, goal, future in zip(verdicts.values(), goals, streams, strict=True):
                wait_until(lambda d=done, g=goal, f=future: len(d) > g or f.done(), 120)

        with ThreadPoolExecutor(len(EVALUATORS)) as pool:
            streams = [pool.submit(stream, team) for team in EVALUATORS]
            try:
                await_every_team()
                for _ in deployment.rotate():
                    await_every_team()
            finally:
                rotated.set()
        for each in streams:
            each.result()
        refused = dict(_attempts(deployment))
        panel = prometheus.spending(at=prometheus.catch_up())
        served = sum(map(sum, verdicts.values()))
        return Sharing(len(sent), served, refused, panel, deployment.counted())


def _attempts(deployment):
    """What `ads` can do to `search`, and what the replaced credentials still open."""

    def fails(words, call, *arguments):
        try:
            call(*arguments)
        except casi.CasiError as error:
            return words in str(error)
        return False

    def assign(run):
        with deployment.client("ads", run) as client:
            client.assign(group_of("ads", run, 10**9))

    with deployment.client("search") as victim, deployment.client("ads") as other:
        victim.set_budget(12345, "secret")
        before = victim.list_budgets()
        yield "list another's budgets", not [b for b in other.list_budgets() if b.total == 12345]
        names = ("secret", "search/secret", "../search/secret", "search/")
        yield "read another's budget", {other.budget(name).total for name in names} == {None}
        for name in names:
            assign(name)
        yield "spend another's budget", victim.list_budgets() == before
        for name in names:
            other.set_budget(0, name)
            other.delete_budget(name)
        yield "change another's budget", victim.list_budgets() == before

        deployment.teams["ads"]["cap"] = 1
        deployment.write_teams()
        yield "pass the cap under a new name", fails("team 'ads' needs", assign, "renamed")
        for name in ("", "ads/", "/"):
            fails("", other.set_budget, CAP, name or None)
            fails("", other.delete_budget, name or None)
        yield "lift its own cap", fails("team 'ads' needs", assign, "renamed")

    with deployment.client("search", token_file=None, token="search-first") as client:
        yield "use the old token", fails("token", client.describe)
    with deployment.client("search", tls_ca=deployment.folder / "old-ca.pem") as client:
        yield "find the old certificate", fails("TLS failed", client.describe)
