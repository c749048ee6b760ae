"""Times each feature through each of its interfaces, at its usual size and at ten times that.

    python -m benchmarks.features [FEATURE ...] [--seed 0] [--cpu]

A group is 8 rollouts of 5 actions of 20 candidates, and no group is sent twice. The command's time
includes its start-up, which the first row gives alone. gRPC sends requests that were encoded
beforehand. A ratio over 10 means that the time grows faster than the input.
"""

import argparse
import contextlib
import functools
import gc
import tempfile
import time
from collections import namedtuple
from pathlib import Path

import grpc
import numpy as np
import psutil

import casi
from benchmarks import audit_scale, tables, timed_plugins, trainer_step
from casi.files import group_to_json, read_groups
from casi.labels import labelled
from casi.trainers import Shaper
from casi.v1 import credit_pb2 as pb
from casi.v1.credit_pb2_grpc import CreditServiceStub
from casi.wire.requests import encode_request, encode_stream_request
from harness import endpoints
from harness.programs import CASI, output
from harness.servers import CasiServer, RedisServer
from harness.small_tokenizers import byte_level

ROLLOUTS, ACTIONS, CANDIDATES, CORPUS = 8, 5, 20, 200
GROUPS_A_MESSAGE = 16
USUAL_OPTIONS = {"backend": "pr_rerun", "fusion": "max", "evaluator": "builtin"}
TABLE = f"{timed_plugins.__file__}:Table"
SCORER = f"{timed_plugins.__file__}:Hashes"

# Each interface takes a size, makes its input, and returns the function to time.
Feature = namedtuple("Feature", ["size", "unit", "interfaces"])


class Bench:
    """Makes the inputs, and sends them through each interface."""

    def __init__(self, folder, seed, server, live):
        self.folder, self.rng = folder, np.random.default_rng(seed)
        self.server, self.live = server, live

    def groups(self, count, *, turns=False, texts=False, **options):
        options = casi.Options(**{**USUAL_OPTIONS, **options})
        return [self._group(turns, texts, options) for _ in range(count)]

    def _group(self, turns, texts, options):
        rng, shape = self.rng, (ROLLOUTS, ACTIONS)
        keys = rng.choice(10**7, CORPUS, replace=False).astype(str)
        grades = rng.choice([0.0, 1.0, 2.0], CORPUS, p=[0.8, 0.15, 0.05])
        scores = rng.normal(size=CORPUS) + rng.normal(size=(*shape, CORPUS))
        found = np.argsort(-scores)[..., :CANDIDATES]
        scores = np.take_along_axis(scores, found, -1).round(4)
        passages = np.array([trainer_step.prose(rng, 30) for _ in keys], object) if texts else None
        turn = np.sort(rng.integers(ACTIONS, size=shape))

        def action(at):
            return casi.Action(
                f"search {at[1]}",
                keys[found[at]].tolist(),
                scores[at],
                grades[found[at]],
                passages[found[at]].tolist() if texts else None,
                turn=int(turn[at]) if turns else None,
            )

        rollouts = [
            casi.Rollout([action((rollout, each)) for each in range(ACTIONS)], rng.normal())
            for rollout in range(ROLLOUTS)
        ]
        return casi.Group(rollouts, query=f"question {rng.integers(2**62)}", options=options)

    def group_file(self, groups):
        path = self.folder / "groups.jsonl"
        path.write_bytes(b"\n".join(map(group_to_json, groups)))
        return path

    def run_files(self, topics):
        """The arguments for five runs, each of 100 documents a topic, and their qrels."""
        paths = [self.folder / f"{number}.run" for number in range(ACTIONS)]
        for path in paths:
            path.write_text(
                "".join(
                    f"{topic} Q0 D{topic}-{document} {rank} {100 - rank} bm25\n"
                    for topic in range(topics)
                    for rank, document in enumerate(self.rng.permutation(CORPUS)[:100], 1)
                )
            )
        qrels = self.folder / "qrels"
        qrels.write_text(
            "".join(f"{n // 20} 0 D{n // 20}-{n % 20} 1\n" for n in range(20 * topics))
        )
        return [*paths, "--qrels", qrels]

    def table_file(self, rows):
        tables.write_tables(self.folder, rows)
        return self.folder / "log.csv"

    def command(self, *arguments):
        """With its default output, which is meant for people to read."""
        return lambda: output(CASI, *arguments, "--server", self.server.address)

    def python(self, groups):
        def send():
            with casi.Client(self.server.address) as client:
                assert len(list(client.stream(groups))) == len(groups)

        return send

    def interfaces(self, groups):
        """For a feature that Python, `casi assign` and gRPC all reach through its groups."""
        return {
            "Python": lambda n: self.python(groups(n)),
            "command": lambda n: self.command("assign", self.group_file(groups(n))),
            "gRPC": lambda n: raw_stream(self.server, groups(n)),
        }

    def through_live_function(self, count):
        groups = self.groups(count, evaluator=None)
        return lambda: list(self.live.stream(groups))

    def check(self, sample):
        return lambda: output(CASI, "check", TABLE, "--sample", sample)

    def read_table(self, rows):
        path = self.table_file(rows)
        return lambda: tables.count_candidates(read_groups(path))

    def label(self, count):
        answers = casi.HoldsAnswer(["rough trails", "4,210", "Mountrail County"])
        rollouts = [each for group in self.groups(count, texts=True) for each in group.rollouts]
        return lambda: [labelled(rollout.actions, answers) for rollout in rollouts]

    def long_episodes(self, turns):
        """Eight groups of agents that search once per turn."""

        def rollout():
            found = self.rng.integers(10 * turns, size=(turns, 3))
            actions = [
                casi.Action("", keys, -keys, keys % 7 == 0, turn=turn)
                for turn, keys in enumerate(found)
            ]
            return casi.Rollout(actions, self.rng.normal())

        options = casi.Options(backend="pr_rerun", method="loo", top_k=2**30, evaluator="builtin")
        return [casi.Group([rollout() for _ in range(ROLLOUTS)], options=options) for _ in range(8)]

    def log(self, count):
        path = self.folder / "log.jsonl"
        audit_scale.write_transcripts(path, count, ROLLOUTS)
        return [path]

    def json_list(self, count):
        path = self.folder / "groups.json"
        path.write_bytes(b"[%s]" % b",".join(map(group_to_json, self.groups(count))))
        return [path]

    def shape_tokens(self, count, *, scores=False):
        tokenizer = byte_level([trainer_step.prose(self.rng, 5000)], size=600)
        step = trainer_step.Agent(tokenizer, count, ACTIONS, self.rng)
        rows = np.arange(len(step.ids))
        given = {"tokenizer": tokenizer, "labels": step.labels}
        if scores:
            given = {"scores": self.rng.random((len(rows), ACTIONS))}
        columns = trainer_step.padded(step.ids), trainer_step.padded(step.masks), rows % 2

        def shape():
            with casi.Client(self.server.address) as client:
                shaper = Shaper(client, options=casi.Options(evaluator="builtin"), trust=1.0)
                shaped = shaper.shape_tokens(*columns, groups=rows // ROLLOUTS, **given)
            assert shaped.metrics["casi/actions"] == len(rows) * ACTIONS

        return shape


class Budgets:
    """A server on Redis, where runs come to be listed by spending from its default budget."""

    def __init__(self, bench, server):
        self.bench, self.server, self.runs = bench, server, 0
        self.client = casi.Client(server.address)

    def listing(self, list_all):
        def prepare(count):
            runs = [f"run-{number}" for number in range(self.runs, count)]
            raw_stream(self.server, self.bench.groups(len(runs)), runs)()
            self.runs = max(self.runs, count)

            def check():
                assert len(list_all()) == count

            return check

        return prepare

    def by_command(self):
        listed = output(CASI, "budget", "list", "--json", "--server", self.server.address)
        return listed.splitlines()

    def by_grpc(self):
        with grpc.insecure_channel(self.server.address) as channel:
            return CreditServiceStub(channel).ListBudgets(pb.ListBudgetsRequest()).budgets

    def feature(self):
        ways = {
            "Python": self.client.list_budgets,
            "command": self.by_command,
            "gRPC": self.by_grpc,
        }
        return Feature(100, "runs", {name: self.listing(way) for name, way in ways.items()})


def raw_stream(server, groups, runs=None):
    runs = runs or ["default"] * len(groups)
    requests = [
        encode_request(group, token=str(number), run=run)
        for number, (group, run) in enumerate(zip(groups, runs, strict=True))
    ]
    starts = range(0, len(requests), GROUPS_A_MESSAGE)
    messages = [encode_stream_request(requests[n : n + GROUPS_A_MESSAGE]) for n in starts]

    def send():
        with grpc.insecure_channel(server.address) as channel:
            call = channel.stream_stream(
                "/casi.v1.CreditService/AssignStream", None, pb.AssignStreamResponse.FromString
            )
            responses = [each for reply in call(iter(messages)) for each in reply.responses]
        assert sum(each.HasField("result") for each in responses) == len(groups), responses[:1]

    return send


def features(bench, budgets):
    def command(name, make_arguments):
        return {"command": lambda n: bench.command(name, *make_arguments(n), "--evaluator=builtin")}

    def group_file(count):
        return [bench.group_file(bench.groups(count))]

    table = command("assign", lambda n: [bench.table_file(n), "--fusion=max"])
    scores = functools.partial(bench.shape_tokens, scores=True)

    def assigning(size, **kind):
        return Feature(size, "groups", bench.interfaces(functools.partial(bench.groups, **kind)))

    return {
        "start-up": Feature(1, "groups", command("assign", group_file)),
        "agreement": assigning(128, turns=True, method="loo"),
        "long-episodes": Feature(30, "turns", bench.interfaces(bench.long_episodes)),
        "shape_tokens": Feature(32, "groups", {"Python": bench.shape_tokens}),
        "scores": Feature(32, "groups", {"Python": scores}),
        "answer-labels": Feature(32, "groups", {"Python": bench.label}),
        "assign-log": Feature(1000, "transcripts", command("assign", bench.log)),
        "audit-log": Feature(1000, "transcripts", command("audit", bench.log)),
        "audit": Feature(128, "groups", command("audit", group_file)),
        "evaluate_table": assigning(128, evaluator="table"),
        "live": Feature(128, "groups", {"Python": bench.through_live_function}),
        "scorer": assigning(128, evaluator="hashes"),
        "rerank": assigning(16, evaluator="rerank", texts=True),
        "judge": assigning(4, evaluator="judge", method="loo", texts=True),
        "check": Feature(24, "pools", {"command": bench.check}),
        "table": Feature(102_400, "rows", {"Python": bench.read_table, **table}),
        "json-list": Feature(128, "groups", command("assign", bench.json_list)),
        "runs": Feature(200, "topics", command("assign", bench.run_files)),
        "budget-list": budgets.feature(),
    }


@contextlib.contextmanager
def started(seed):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        reranker = enter(endpoints.MockEndpoint(endpoints.reranker))
        judge = enter(endpoints.MockEndpoint(endpoints.judge))
        flags = [
            "--default-evaluator=table",
            *("--evaluator", f"table={TABLE}", "--evaluator", f"judge=judge:{judge.url}"),
            *("--scorer", f"hashes={SCORER}", "--scorer", f"rerank=rerank:{reranker.url}"),
        ]
        live = enter(casi.Client.local(evaluator=timed_plugins.Totals().evaluate))
        folder = Path(enter(tempfile.TemporaryDirectory()))
        bench = Bench(folder, seed, enter(CasiServer(*flags)), live)
        redis = enter(RedisServer())
        budgets = Budgets(bench, enter(CasiServer("--redis-url", redis.url, "--budget", 10**9)))
        enter(budgets.client)
        yield features(bench, budgets)


def cpu_seconds():
    """Of this process and all that it has started, whether or not they have ended."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [own, *own.children(recursive=True)])


def seconds(work, clock):
    gc.collect()
    gc.freeze()  # or the work would pay for collections that walk all of its input
    start = clock()
    work()
    elapsed = clock() - start
    gc.unfreeze()
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("features", nargs="*", metavar="FEATURE", help="default: all")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--cpu", action="store_true", help="all processes' CPU time, not wall time")
    arguments = parser.parse_args()
    clock = cpu_seconds if arguments.cpu else time.perf_counter
    with started(arguments.seed) as known:
        if unknown := set(arguments.features) - set(known):
            parser.error(f"no feature {min(unknown)!r}: choose from {', '.join(known)}")
        print("| Feature | Usual size | Python | Command | gRPC |\n|---|---|---|---|---|")
        for name in arguments.features or known:
            size, unit, interfaces = known[name]
            usual, tenfold = (
                {way: seconds(prepare(count), clock) for way, prepare in interfaces.items()}
                for count in (size, 10 * size)
            )
            cells = [
                f"{usual[way]:.3f} s, {tenfold[way]:.3f} s ({ratio(tenfold[way], usual[way])})"
                if way in interfaces
                else ""
                for way in ("Python", "command", "gRPC")
            ]
            print(f"| {name} | {size:,} {unit} | {' | '.join(cells)} |", flush=True)


def ratio(tenfold, usual):
    return f"{tenfold / usual:.1f}x" if usual else "too quick for the clock"


if __name__ == "__main__":
    main()
