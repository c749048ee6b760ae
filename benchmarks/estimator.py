"""Compare casi's Shapley estimate with shapiq's estimators, at equal evaluator calls.

    python benchmarks/estimator.py DATA [--actions 12 20 32] [--calls 64 256] [--games 16]

It needs shapiq 1.8, xgboost and lightgbm, and so Python 3.12.

DATA holds clef-ehealth-2016/variant{1..6}.run, its qrels.txt, and groups/clef-variants.jsonl and
groups/nfcorpus-rewrites.jsonl. The estimator was tuned on the first 10 topics of each; this script
starts after them. Every subset counts as a call, even where two have the same pool.

The columns are: the least mean squared error of shapiq's estimators; that over casi's; the same
when casi is not shown the relevance labels; how often the truth was within two of casi's standard
errors; and casi's CPU time.
"""

from __future__ import annotations

import argparse
import json
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from casi.credit.estimation.regression import PairRegression
from casi.credit.estimation.sample_plan import Overlap
from casi.credit.estimation.sampling import draw_pairs
from casi.credit.estimation.shapley import plan_shapley

TUNING_TOPICS = 10
REFERENCE_PAIRS = 2**16

Ranking = list[tuple[str, float]]  # keys and their relevance, best first
Game = Callable[[np.ndarray], np.ndarray]  # bool[subsets, actions] to values


@dataclass(frozen=True)
class Rollout:
    shares: np.ndarray  # [actions, candidates]: the RRF share, or 0 where not found
    relevance: np.ndarray

    @classmethod
    def of(cls, rankings: list[Ranking]) -> Rollout:
        relevance = {key: grade for ranking in rankings for key, grade in ranking}
        column = {key: index for index, key in enumerate(sorted(relevance))}
        shares = np.zeros((len(rankings), len(column)))
        for row, ranking in zip(shares, rankings, strict=True):
            for rank, (key, _) in enumerate(ranking, start=1):
                row[column[key]] = 2**40 // (60 + rank) / 2**40
        return cls(shares, np.array([relevance[key] for key in column], dtype=float))

    def overlap(self) -> Overlap:
        return Overlap(
            found=self.shares > 0,
            scores=np.where(self.shares > 0, self.shares, -np.inf),
            values=self.relevance,
            twins=np.arange(len(self.shares)),
            repeats_count=True,
            identify=lambda masks: [mask.tobytes() for mask in masks],
        )


def read_rankings(path: Path) -> list[list[Ranking]]:
    """Return each group's distinct non-empty result lists."""
    topics = []
    for line in path.read_text().splitlines():
        actions = [a for rollout in json.loads(line)["rollouts"] for a in rollout["actions"]]
        lists = {a["key"]: [(c["key"], c["value"]) for c in a["candidates"]] for a in actions}
        topics.append([ranking for ranking in lists.values() if ranking])
    return topics


def read_runs(folder: Path) -> list[list[Ranking]]:
    """Return each topic's six runs of 50."""
    rows = map(str.split, (folder / "qrels.txt").read_text().splitlines())
    grades = {(topic, key): float(grade) for topic, _, key, grade in rows}
    topics = defaultdict(lambda: defaultdict(list))
    for path in sorted(folder.glob("*.run")):
        for topic, _, key, *_ in map(str.split, path.read_text().splitlines()):
            topics[topic][path].append((key, grades.get((topic, key), 0.0)))
    return [list(topics[topic].values()) for topic in sorted(topics)]


class Rollouts:
    """Builds rollouts of any number of actions from real result lists."""

    def __init__(self, data: Path) -> None:
        self._clef = read_rankings(data / "groups/clef-variants.jsonl")
        self._nfcorpus = read_rankings(data / "groups/nfcorpus-rewrites.jsonl")
        self._runs = read_runs(data / "clef-ehealth-2016")

    def clef(self, topic: int, actions: int, rng: np.random.Generator) -> Rollout:
        """A topic's 12 lists of 20, and beyond those, random parts of its runs."""
        lists = self._clef[topic][:actions]
        return Rollout.of(lists + self._parts(topic, actions - len(lists), rng))

    def runs(self, topic: int, actions: int, rng: np.random.Generator) -> Rollout:
        """Random parts of a topic's runs."""
        return Rollout.of(self._parts(topic, actions, rng))

    def nfcorpus(self, topic: int, actions: int, rng: np.random.Generator) -> Rollout:
        """The rewrites of several queries: clusters that hardly overlap one another."""
        lists = [ranking for query in self._nfcorpus[3 * topic :] for ranking in query]
        return Rollout.of(lists[:actions])

    def _parts(self, topic: int, count: int, rng: np.random.Generator) -> list[Ranking]:
        runs = [self._runs[topic][index % len(self._runs[topic])] for index in range(count)]
        return [[run[i] for i in np.sort(rng.permutation(len(run))[:20])] for run in runs]


def top_gains(ordered: np.ndarray, gains: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weigh the gains of each pool's first few, given bool[pools, candidates] in ranked order."""
    places = np.minimum(np.cumsum(ordered, axis=1, dtype=np.int16) * ordered, len(weights) + 1)
    return np.concatenate([[0], weights, [0]])[places] @ gains


def dcg(top: int) -> np.ndarray:
    return 1 / np.log2(np.arange(top) + 2)


def reranker(rollout: Rollout, rng: np.random.Generator, skill: float = 1.0) -> Game:
    """DCG@10 after ranking by relevance plus noise, which the estimator is not shown."""
    order = np.argsort(-skill * rollout.relevance - rng.normal(size=len(rollout.relevance)))
    shares, gains = rollout.shares[:, order], rollout.relevance[order]
    return lambda members: top_gains(members @ shares > 0, gains, dcg(10))


def blind_reranker(rollout: Rollout, rng: np.random.Generator) -> Game:
    return reranker(rollout, rng, skill=0.0)


def auction(rollout: Rollout, rng: np.random.Generator) -> Game:
    """Revenue from three slots, each paying the next hidden bid."""
    bids = rng.lognormal(0.3 * rollout.relevance, 0.6)
    order = np.argsort(-bids)
    shares, clicks = rollout.shares[:, order], np.array([0, 1, 0.6, 0.3])
    return lambda members: top_gains(members @ shares > 0, bids[order], clicks)


def recall(rollout: Rollout, rng: np.random.Generator) -> Game:
    return lambda members: (members @ rollout.shares > 0) @ (rollout.relevance > 0).astype(float)


def fused_top(rollout: Rollout, members: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each pool's first candidates under RRF, and whether each place is filled."""
    fused = members @ rollout.shares
    first = np.argsort(-fused, axis=1, kind="stable")[:, :top]
    return first, np.take_along_axis(fused, first, axis=1) > 0


def builtin(rollout: Rollout, rng: np.random.Generator) -> Game:
    """DCG@10 of the fused ranking."""

    def value(members: np.ndarray) -> np.ndarray:
        first, filled = fused_top(rollout, members, 10)
        return (rollout.relevance[first] * filled) @ dcg(10)

    return value


def two_stage(rollout: Rollout, rng: np.random.Generator) -> Game:
    """A hidden reranker that is given only the first 30 of the fused ranking."""
    hidden = rollout.relevance + rng.normal(size=len(rollout.relevance))

    def value(members: np.ndarray) -> np.ndarray:
        first, filled = fused_top(rollout, members, 30)
        best = np.argsort(np.where(filled, -hidden[first], np.inf), axis=1)[:, :10]
        return np.take_along_axis(rollout.relevance[first] * filled, best, axis=1) @ dcg(10)

    return value


def unanimity(rollout: Rollout, rng: np.random.Generator) -> Game:
    """A sum of rewards, each for holding all of one to five random actions."""
    actions = len(rollout.shares)
    teams = np.array([rng.permutation(actions) < rng.integers(1, 6) for _ in range(3 * actions)])
    rewards = rng.normal(size=len(teams))
    return lambda members: (~members @ teams.T.astype(float) == 0) @ rewards


def voting(rollout: Rollout, rng: np.random.Generator) -> Game:
    votes = rng.exponential(size=len(rollout.shares))
    return lambda members: (members @ votes > votes.sum() / 2).astype(float)


def saturating(rollout: Rollout, rng: np.random.Generator) -> Game:
    weights = rng.exponential(size=len(rollout.shares))
    return lambda members: np.sqrt(members @ weights)


def noisy_sum(rollout: Rollout, rng: np.random.Generator) -> Game:
    """An additive game, with independent noise on every subset."""
    weights, phases = rng.normal(size=(2, len(rollout.shares)))
    return lambda members: members @ weights + np.sin(1e4 * (members @ phases))


def pairwise(rollout: Rollout, rng: np.random.Generator) -> Game:
    """Interactions of two actions at most, which suits paired sampling."""
    effects = rng.normal(size=(len(rollout.shares),) * 2)
    return lambda members: ((members @ effects) * members).sum(axis=1)


RETRIEVAL_GAMES = [
    ("clef", reranker),
    ("clef", blind_reranker),
    ("runs", reranker),
    ("nfcorpus", reranker),
    ("clef", auction),
    ("clef", recall),
    ("clef", two_stage),
    ("clef", builtin),
]
UNRELATED_GAMES = [
    ("clef", unanimity),
    ("clef", voting),
    ("clef", saturating),
    ("clef", noisy_sum),
    ("clef", pairwise),
]


def members_of(masks: np.ndarray, actions: int) -> np.ndarray:
    return (masks[:, None] >> np.arange(actions, dtype=np.uint64) & np.uint64(1)).astype(bool)


def reference(game: Game, actions: int, rng: np.random.Generator) -> np.ndarray:
    """The definition up to 16 actions. Beyond, a large sample, whose own error counts for all."""
    if actions > 16:
        pairs = draw_pairs(actions, REFERENCE_PAIRS, rng)
        gaps = np.concatenate([game(part) - game(~part) for part in np.array_split(pairs, 64)])
        return game(np.ones((1, actions), bool)) / actions + PairRegression(pairs).weights @ gaps
    members = members_of(np.arange(2**actions, dtype=np.uint64), actions)
    values, sizes = game(members), members.sum(axis=1)
    weights = np.array([1 / (actions * math.comb(actions - 1, size)) for size in range(actions)])
    return np.array([weights[sizes[~has]] @ (values[has] - values[~has]) for has in members.T])


def peer_estimates(game: Game, actions: int, calls: int, seed: int) -> dict[str, np.ndarray]:
    import shapiq

    seeded = {"n": actions, "random_state": seed}
    peers = {
        "permutation": shapiq.PermutationSamplingSV(**seeded),
        "KernelSHAP": shapiq.KernelSHAP(**seeded, pairing_trick=True),
        "SVARM": shapiq.SVARM(**seeded),
        "LeverageSHAP": shapiq.LeverageSHAP(**seeded),
        "RegressionMSR": shapiq.RegressionMSR(**seeded, index="SV"),
        "ProxySHAP": shapiq.ProxySHAP(**seeded, index="SV", max_order=1),
        "OddSHAP": shapiq.OddSHAP(**seeded),
    }
    estimates = {}
    for name, peer in peers.items():
        # shapiq spends one call on the empty set.
        result = peer.approximate(calls + 1, lambda rows: game(np.atleast_2d(rows).astype(bool)))
        estimates[name] = np.array([result[(action,)] for action in range(actions)])
    return estimates


def casi_estimate(
    rollout: Rollout, game: Game, calls: int, seed: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return credits, standard errors, and CPU seconds outside the game."""
    start = time.process_time()
    sample = plan_shapley(rollout.overlap(), max_pools=calls, rng=np.random.default_rng(seed))
    planning = time.process_time() - start
    assert len(sample.masks) <= calls
    values = game(members_of(sample.masks, len(rollout.shares)))
    start = time.process_time()
    return *sample.credit(values), planning + time.process_time() - start


def compare(games: list[tuple[Rollout, Game, np.ndarray]], calls: int) -> str:
    peers, ours, unlabelled, covered, seconds = defaultdict(list), [], [], [], []
    for seed, (rollout, game, truth) in enumerate(games):
        for name, found in peer_estimates(game, len(truth), calls, seed).items():
            peers[name].append((found - truth) ** 2)
        credits, standard_errors, spent = casi_estimate(rollout, game, calls, seed)
        ours.append((credits - truth) ** 2)
        covered.append(np.abs(credits - truth) <= 2 * standard_errors + 1e-12)
        seconds.append(spent)
        no_values = replace(rollout, relevance=0 * rollout.relevance)
        unlabelled.append((casi_estimate(no_values, game, calls, seed)[0] - truth) ** 2)
    best, name = min((np.mean(squares), name) for name, squares in peers.items())
    return (
        f"{best:.1e} {name} | {best / np.mean(ours):.3g} | {best / np.mean(unlabelled):.3g} | "
        f"{np.mean(covered):.0%} | {1000 * np.median(seconds):.0f}"
    )


def build_games(
    rollouts: Rollouts, source: str, kind: Callable[..., Game], actions: int, topics: range
) -> list[tuple[Rollout, Game, np.ndarray]]:
    games = []
    for topic in topics:
        rng = np.random.default_rng([topic, actions])
        rollout = getattr(rollouts, source)(topic, actions, rng)
        game = kind(rollout, rng)
        games.append((rollout, game, reference(game, actions, rng)))
    return games


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--actions", type=int, nargs="+", default=[12])
    parser.add_argument("--calls", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--games", type=int, default=16, help="of each kind, at most 40")
    parser.add_argument("--unrelated", action="store_true", help="games that ignore the candidates")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn of their small samples
    rollouts, topics = Rollouts(args.data), range(TUNING_TOPICS, TUNING_TOPICS + args.games)
    print("| Actions | Game | Calls | shapiq's best MSE | Over ours | No values | Covered | ms |")
    print("|---" * 8 + "|")
    for actions in args.actions:
        for source, kind in UNRELATED_GAMES if args.unrelated else RETRIEVAL_GAMES:
            games = build_games(rollouts, source, kind, actions, topics)
            for calls in args.calls:
                label = f"{actions} | {kind.__name__}, {source} | {calls}"
                print(f"| {label} | {compare(games, calls)} |", flush=True)


if __name__ == "__main__":
    main()
