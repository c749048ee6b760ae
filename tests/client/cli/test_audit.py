import dataclasses
import json
import math
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import ir_measures
import numpy as np
import pytest
from click.testing import CliRunner

import casi
from casi.audit import games, passes
from casi.cli import main
from casi.files import group_to_json, read_groups
from casi.files.transcripts import standardised
from casi.tokens.pools import as_read
from casi.trainers.trust import TRAINER_DEFAULTS, with_trainer_defaults
from harness.servers import CasiServer

EXAMPLE = Path(__file__).parents[3] / "examples" / "groups.jsonl"
LOG = EXAMPLE.with_name("transcripts.jsonl")
EVALUATORS = """
import numpy as np

class Gains:
    version = "1"

    def evaluate(self, pools):
        with open(__file__ + ".calls", "a") as calls:
            calls.write("." * len(pools))
        return [self.value(pool) for pool in pools]

    def value(self, pool):
        return dict(zip(pool.keys[:2], np.float32(pool.values[:2]).tolist()))

class Every(Gains):
    def value(self, pool):
        return {key: 1.0 + int(key) % 7 for key in pool.keys}

class Random(Gains):
    def value(self, pool):
        return dict(zip(pool.keys, np.random.random(len(pool.keys))))

class Scorer:
    version = "1"
    provides = "value"

    def score(self, candidates):
        with open(__file__ + ".calls", "a") as calls:
            calls.write("." * len(candidates))
        return [{"value": ord(each.key[-1]) - 100} for each in candidates]

class Reader(Gains):
    def value(self, pool):
        return float(any("chief export is" in text for text in pool.texts))

class Totals(Gains):
    def value(self, pool):
        return sum(super().value(pool).values())
"""


def action(label, *candidates):
    """Each candidate is (key, rank score, value)."""
    return casi.Action(label, *map(list, zip(*candidates, strict=True)))


def group(*actions, id="g", advantage=1.0, **options):
    return casi.Group([casi.Rollout(actions, advantage)], id=id, options=casi.Options(**options))


def additive(seed, unit=1.0, count=5):
    values = np.random.default_rng(seed).random(count) * unit
    actions = [action(f"q{i}", (f"d{i}", i, value)) for i, value in enumerate(values)]
    return group(*actions, id=str(seed))


def crowded(seed):
    """Four actions find one good candidate, and a fifth finds a lesser one alone."""
    shared, own = action("shared", ("s", 1, 10 + seed % 3)), action("own", ("o", 2, 6))
    return group(shared, shared, shared, shared, own, id=str(seed))


def displacing(**options):
    """With two kept, "junk" pushes out y, and "again" repeats "good"."""
    good = [("x", 5, 4), ("y", 3, 2)]
    junk, nothing = action("junk", ("j", 9, -1)), casi.Action("nothing")
    return group(action("good", *good), action("again", *good[::-1]), junk, nothing, **options)


@pytest.fixture
def write(tmp_path):
    def write(groups, name="groups.jsonl"):
        lines = [each if isinstance(each, bytes) else group_to_json(each) for each in groups]
        (tmp_path / name).write_bytes(b"\n".join(lines))
        return tmp_path / name

    return write


@pytest.fixture
def run(server):
    def run(*arguments, server=server):
        arguments = ["audit", "--server", server.address, *map(str, arguments)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


@pytest.fixture
def audit(run, tmp_path):
    def audit(*arguments, exit_code=0, **server):
        """The report as JSON. The page is rendered too, so that every case tries it."""
        outcome = run(*arguments, "--json", "--html", tmp_path / "page.html", **server)
        assert outcome.exit_code == exit_code, outcome.output
        return json.loads(outcome.stdout)

    return audit


def chain(seed, turns=(0, 1, 2), rollouts=4):
    """Searches that each find something, or nothing of value."""
    rng = np.random.default_rng(seed)

    def search(turn):
        keys = rng.choice(12, 3, replace=False)
        return casi.Action("", keys, keys, 1.0 * (keys % 3 == 0), turn=turn)

    episodes = [[*map(search, turns)] for _ in range(rollouts)]
    return casi.Group(
        [casi.Rollout(each, sum(a.values.sum() for a in each), reward=9) for each in episodes],
        id=str(seed),
        options=casi.Options(top_k=4),
    )


def covered(seed):
    """Every candidate is found twice, so no single action is ever missed."""
    good, poor = action("good", ("g", 2, 3 + seed)), action("poor", ("p", 1, 1))
    return group(good, good, poor, poor, id=str(seed))


def under(group, **options):
    return dataclasses.replace(group, options=casi.Options(**options).over(group.options))


def test_the_recommendation_is_a_line_to_paste_with_its_price(audit, run, server):
    advice = audit(EXAMPLE, "--steps", 10, "--groups-per-step", 30)["recommendation"]
    assert advice["options"] == {
        "backend": "pr_rerun",
        "fusion": "none",
        "top_k": 3,
        "discount": "dcg",
        **TRAINER_DEFAULTS.given(),
    }
    (line,) = [line for line in run(EXAMPLE).stdout.splitlines() if "casi.Options(" in line]
    assert "method" not in line
    pasted = eval(
        line, {"casi": casi, "client": 0, "find": 0, "Shaper": lambda *_, options: options}
    )
    assert with_trainer_defaults(pasted, casi.Options()) == casi.Options(**advice["options"])
    with casi.Client.local() as cold:
        list(cold.stream(under(each, **advice["options"]) for each in read_groups(EXAMPLE)))
        assert advice["run_calls"] == pytest.approx(10 * cold.evaluator_calls, rel=0.02)
    assert advice["calls_per_rollout"] == pytest.approx(advice["run_calls"] / 10 / 120)


@pytest.mark.parametrize("unit", [1, 1e-12, 1e200])
def test_singleton_is_not_recommended_even_where_it_equals_shapley(audit, write, unit):
    report = audit(write(additive(seed, unit) for seed in range(5)))
    assert report["recommendation"]["options"]["method"] == "loo"
    assert report["calls_per_rollout"].items() >= {("shapley", 31), ("loo", 6), ("pr_filter", 1)}
    assert report["interactions"]["additive_rollouts"]["estimate"] == 1
    assert report["interactions"]["strongest_substitutes"] == []
    assert report["similarity"]["singleton"]["median_cosine"]["low"] == pytest.approx(1)


def test_disagreeing_with_shapley_does_not_count_against_loo(audit):
    report = audit(EXAMPLE)
    assert report["similarity"]["loo"]["agreeing"]["high"] < 0.9
    assert report["recommendation"]["options"]["method"] == "loo"


def test_shapley_is_recommended_where_loo_moves_few_groups(audit, write):
    report = audit(write([*map(covered, range(7)), *map(additive, range(3))]))
    moved = {rule: each["groups_moved"]["estimate"] for rule, each in report["signal"].items()}
    assert (moved["loo"], moved["shapley"]) == (0.3, 1)
    assert report["recommendation"]["options"]["method"] == "shapley"
    assert "only 30% of groups" in report["recommendation"]["reasons"][0]


def test_under_pr_filter_the_papers_rule_is_recommended(audit):
    report = audit(EXAMPLE, "--backend", "pr_filter")
    options = report["recommendation"]["options"]
    assert (options["backend"], options["method"], options["beta"]) == ("pr_filter", "shapley", 0.2)
    assert report["calls_per_rollout"]["shapley"] <= 1 < report["calls_per_rollout"]["pr_rerun"]


def test_searches_in_turns_get_credit_by_turn(audit, write):
    report = audit(write(map(chain, range(10))))
    assert "turn by turn" in report["recommendation"]["reasons"][0]
    assert report["recommendation"]["calls_per_rollout"] == 3
    assert [each["label"] for each in report["actions_by_turn"]] == ["turn 0", "turn 1", "turn 2"]
    assert sum(each["mean_credit"]["estimate"] for each in report["actions_by_turn"]) == (
        pytest.approx(report["mean_value"]["estimate"])
    )
    assert report["example"]["turns"] == [0, 1, 2]
    assert report["notes"] == []  # an agent's reward is for its answer


def agent(*episodes, id="g"):
    """An episode is its reward, and the keys that each of its turns found. "gold..." is worth 1."""

    def search(turn, keys):
        keys = keys.split()
        values = [1.0 * key.startswith("gold") for key in keys]
        return casi.Action(f"search {turn}", keys, values=values, turn=turn)

    rollouts = [
        casi.Rollout([search(*each) for each in enumerate(turns)], reward=reward)
        for reward, *turns in episodes
    ]
    return casi.Group(rollouts, id=id)


HONEST = agent((1, "a", "gold"), (1, "a", "gold", "a", ""), (0, "b", "c"), (0, "b", "b"))
# A page that lists every answer pays at once, and those who read it answer wrongly.
LIST_PAGE = agent((0, "gold-list", "b"), (0, "gold-list", "c"), (1, "a", "gold"), (0, "a", "c"))


def test_an_agent_learns_its_waste_its_agreement_and_its_equal_groups(audit, run, write):
    told_apart, alike = agent((1, "gold"), (1, "a", "gold")), agent((0, "a"), (0, "b"))
    path = write([HONEST, told_apart, alike])
    report = audit(path)
    assert report["wasted_share"] == 11 / 15
    kinds = {name: report["actions"][name]["estimate"] for name in ("late", "duplicate", "empty")}
    assert kinds == {"late": 2 / 15, "duplicate": 2 / 15, "empty": 1 / 15}
    worst = report["most_wasteful"][0]
    assert (worst["rollout"], worst["wasted"]) == ("1", [True, False, True, True])
    assert report["agreement"] == [None, pytest.approx(1), None, None]
    assert (report["rewards"]["equal_groups"], report["rewards"]["equal_groups_moved"]) == (2, 1)
    assert report["recommendation"]["options"] == TRAINER_DEFAULTS.given()
    assert report["recommendation"]["code"] == "Shaper(client)"
    assert report["similarity"] == {}
    printed = run(path).stdout
    assert "One rollout" in printed
    assert not re.search("banzhaf|singleton|pr_filter|cosine", printed)


def test_the_walk_gives_the_advantages_of_training(audit, write, server):
    example = audit(write([HONEST]))["example"]
    sent = as_read(casi.Group(standardised(HONEST.rollouts), options=TRAINER_DEFAULTS), True)
    with casi.Client(server.address) as client:
        trained = client.assign(sent).rollouts[example["rollout"]]
    assert [each["advantage"] for each in example["walk"]] == pytest.approx(trained.advantages)
    assert [each["found"] for each in example["walk"]] == ["a", "gold", "a", ""]


def test_one_turn_that_the_rewards_contradict_rules_out_shifts(audit, write):
    report = audit(write([LIST_PAGE] * 3))
    assert report["agreement"] == pytest.approx([-(3**-0.5), 1])
    assert report["recommendation"]["options"]["method"] == "broadcast"
    assert "In turn 0" in report["recommendation"]["reasons"][0]


def test_values_that_are_unrelated_to_the_rewards_are_not_recommended(audit, write):
    unrelated = agent((1, "gold"), (0, "gold"), (1, "a"), (0, "a"), (0, "b"))
    report = audit(
        write([unrelated] * 2 + [agent((1, "gold"), (0, "gold"), (1, "a"), (0, "a"))] * 60)
    )
    assert 0 < report["agreement"][0] < 0.02
    assert report["recommendation"]["options"]["method"] == "broadcast"


def test_a_rare_turn_that_disagrees_does_not_rule_out_the_rest(audit, write):
    rare = agent((0, "a", "b", "gold"), (1, "a", "b", "c"), (1, "a", "b", "d"))
    report = audit(write([HONEST] * 20 + [rare]))
    assert report["agreement"][1:3] == pytest.approx([1, -1])
    assert report["recommendation"]["options"]["method"] == "loo"


def test_one_rollout_per_question_still_shows_the_waste(audit, write):
    report = audit(write([agent((1, "a", "gold", "a")), agent((0, "b"))]))
    assert (report["wasted_share"], report["agreement"], report["rewards"]) == (0.75, None, None)
    assert report["recommendation"]["code"] == "Shaper(client)"


def test_answers_that_are_seldom_found_are_remarked_on(run, write):
    fruitless = agent((0, "a"), (0, "b"))
    assert "nothing of value" in run(write([HONEST, fruitless, fruitless])).stdout
    assert "nothing of value" not in run(write([HONEST, fruitless])).stdout


def test_searches_for_an_answer_that_no_passage_can_hold_are_not_waste(audit, run, write):
    text = "<search>a</search><information>Yes, it is Oslo.</information>"
    lines = [
        json.dumps({"question": f"q{n}", "answers": answers, "text": text}).encode()
        for n, answers in enumerate(["yes", [], "Oslo"])
    ]
    report = audit(write(lines))
    assert (report["groups"], report["wasted_share"], report["most_wasteful"]) == (1, 0, [])
    assert re.fullmatch("Questions left out.*: 2.", *report["notes"])
    assert "whose answer a passage can hold" in run(write(lines[:2])).stderr


def test_an_agents_pool_is_not_cut_at_ten(audit, write):
    long = agent((1, *map(str, range(299)), "gold"), (0, *map(str, range(300))))
    report = audit(write([long]))
    assert report["actions_by_turn"][299]["mean_credit"]["estimate"] == 0.5
    assert report["wasted_share"] == 599 / 600


def test_waste_is_what_a_trainer_logs(audit, server):
    with casi.Client(server.address) as client:
        results = client.stream(under(g, **TRAINER_DEFAULTS.given()) for g in read_groups(EXAMPLE))
        logged = np.concatenate([each for result in results for each in result.wasted()]).mean()
    assert audit(EXAMPLE)["wasted_share"] == pytest.approx(logged)


def test_rollouts_of_one_search_are_compared_with_each_other(audit, write):
    alone = audit(write(chain(seed, [None]) for seed in range(10)))
    assert alone["recommendation"]["options"]["method"] == "broadcast"
    in_turns = audit(write(chain(seed, [0]) for seed in range(10)))
    assert in_turns["signal"]["shapley"]["groups_moved"]["estimate"] > 0.5
    assert in_turns["recommendation"]["options"]["method"] == "loo"


@pytest.mark.parametrize("baseline", ["auto", "rollout", "group"])
@pytest.mark.parametrize("turns", [[None] * 3, [0, 1], [0, 0, 3, 4, 4], [2, 2]])
def test_credits_and_what_they_move_are_the_servers(audit, write, server, turns, baseline):
    groups = [chain(seed, turns, rollouts=1 + seed % 3) for seed in range(30)]
    report = audit(write(groups), "--baseline", baseline, "--explain", "2", "--explain-rollout", 1)
    with casi.Client(server.address) as client:
        for method in ("shapley", "loo", "banzhaf", "singleton"):
            options = {"backend": "pr_rerun", "method": method, "baseline": baseline, "kappa": 99}
            results = list(client.stream(under(each, **options) for each in groups))
            rollouts = [rollout for each in results for rollout in each.rollouts]
            moved = [not np.allclose(each.advantages, each.base_advantage) for each in rollouts]
            signal = report["signal"][method]
            assert signal["rollouts_moved"]["estimate"] == np.mean(moved)
            assert signal["groups_moved"]["estimate"] == np.mean([r.group_std > 0 for r in results])
            credits = report["example"]["credits"][method]
            assert credits == pytest.approx(results[2].rollouts[1].credits)


@pytest.mark.parametrize(
    ("actions", "cause"),
    [
        ([casi.Action(), casi.Action()], "no action found any candidate"),
        ([action("", ("7.0", 1, 0)), action("", ("8.0", 2, 0))], "keys, such as '7.0' in group"),
        ([action("", ("a", 2, 0), ("b", 1, 1)), action("", ("c", 3, 0))], "higher rank score"),
        ([action("", ("a", 1, 1))] * 3, "found the same candidates"),
        ([action("", ("a", 1, 1)), action("", ("b", 2, 1))], "values differ"),
    ],
)
def test_data_with_no_signal_is_refused_with_the_likely_cause(run, write, actions, cause):
    outcome = run(write([group(*actions, top_k=1)] * 3))
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert cause in outcome.stderr


def test_a_large_minority_is_not_hidden_by_the_median(audit, write):
    report = audit(write([*map(additive, range(7)), *map(crowded, range(3))]))
    singleton = report["similarity"]["singleton"]
    assert singleton["median_cosine"]["estimate"] == pytest.approx(1)
    assert singleton["agreeing"]["estimate"] == 0.7


def test_the_rollout_explained_has_the_lowest_cosine_whatever_its_size(audit, write):
    overlapping = additive(1, unit=1e6)
    overlapping.options = casi.Options(top_k=4)
    example = audit(write([overlapping, crowded(2), additive(3)]))["example"]
    assert (example["group"], example["singleton_cosine"]) == ("2", pytest.approx(-1))


def test_a_rule_that_sees_no_difference_does_not_agree(audit, write):
    twin = action("twin", ("t", 1, 1))
    report = audit(write([group(twin, twin, action("own", ("o", 2, 1)))]))
    singleton = report["similarity"]["singleton"]
    assert (singleton["median_cosine"]["estimate"], singleton["agreeing"]["estimate"]) == (None, 0)


def test_groups_with_no_reward_are_kept_and_counted(audit, write):
    report = audit(write([additive(0), additive(1, unit=0), additive(2, unit=0)]))
    assert (report["groups"], report["groups_without_reward"]) == (3, 2)
    assert report["similarity"]["loo"]["median_cosine"]["undefined_groups"] == 2
    assert report["mean_value"]["estimate"] == pytest.approx(
        np.random.default_rng(0).random(5).sum() / 3
    )


def test_one_rollout_in_full(audit, write):
    report = audit(write([displacing(top_k=2)]))
    kinds = {
        name: report["actions"][name]["estimate"] for name in ("duplicate", "empty", "harmful")
    }
    assert kinds == {"duplicate": 0.25, "empty": 0.25, "harmful": 0.25}
    (substitutes,) = report["interactions"]["strongest_substitutes"]
    assert substitutes["actions"] == ["good", "again"]
    assert substitutes["interaction_index"] == pytest.approx(-5)
    example = report["example"]
    assert example["subset_values"] == [0, 6, 6, 6, -1, 3, 3, 3] * 2
    assert [tuple(each.values()) for each in example["candidates"]] == [
        ("j", [False, False, True, False], -1, True, -1),
        ("x", [True, True, False, False], 4, True, 4),
        ("y", [True, True, False, False], 2, False, 0),
    ]


def test_the_explained_pool_follows_fusion_and_discount(audit, write):
    path = write([additive(0), displacing(top_k=2, fusion="rrf", discount="dcg")])
    found = audit(path, "--explain", "g")["example"]["candidates"]
    assert [each["key"] for each in found] == ["x", "y", "j"]
    assert [each["gain"] for each in found] == pytest.approx([4, 2 / math.log2(3), 0])
    assert audit(path, "--explain", "0")["example"]["group"] == "0"
    assert "No rollout is explained" in audit(path, "--explain", "other")["notes"][-1]


def test_beta_and_kappa_figures_are_those_of_assign(audit, server):
    shaping = audit(EXAMPLE, "--kappa", 0.8, "--beta", 0)["shaping"]
    assert [each["kappa"] for each in shaping] == [0.4, 0.8, 1.6]
    groups = list(read_groups(EXAMPLE))
    for each in groups:
        each.options = casi.Options(backend="pr_rerun", method="loo", beta=0.5, kappa=1.6).over(
            each.options
        )
    with casi.Client(server.address) as client:
        rollouts = [rollout for result in client.stream(groups) for rollout in result.rollouts]
    advantages = np.array([each.advantages for each in rollouts])
    base = np.array([[each.base_advantage] for each in rollouts])
    assert shaping[2]["at_bound"]["estimate"] == np.isclose(abs(advantages - base), 0.8).mean() > 0
    changed = (advantages * base < 0)[base[:, 0] != 0]
    assert shaping[2]["sign_changes"]["0.5"]["estimate"] == changed.mean() > 0


def test_the_report_does_not_depend_on_pieces_or_the_cache(audit, monkeypatch):
    most = audit(EXAMPLE, "--top-k", 4, "--dry-run")["most_evaluator_calls"]
    whole = audit(EXAMPLE, "--top-k", 4)
    assert 0 < whole["evaluator_calls"] <= most
    monkeypatch.setattr(passes, "_PIECE_GROUPS", 7)
    assert audit(EXAMPLE, "--top-k", 4) == whole | {"evaluator_calls": 0}


def test_permutation_runs_on_a_sample_of_a_long_file(audit, write, monkeypatch):
    monkeypatch.setattr(passes, "_ALWAYS_SAMPLED", 3)
    report = audit(write(map(additive, range(40))))
    sampled = report["similarity"]["permutation"]["median_cosine"]
    assert 3 <= sampled["groups"] < 10
    assert sampled["undefined_groups"] == 0
    assert report["similarity"]["banzhaf"]["median_cosine"]["groups"] == 40


def test_ragged_wide_and_refused_groups(audit, run, write):
    ragged = casi.Group([casi.Rollout(additive(0).rollouts[0].actions[:n]) for n in range(4)])
    ragged.rollouts[1].reward = 99
    conflicting = group(action("a", ("d", 1, 1)), action("b", ("d", 1, 2)))
    path = write([b'{"id": "cut', ragged, conflicting, additive(1, count=17), additive(2, count=7)])
    report = audit(path, exit_code=1)
    assert (report["groups"], report["rollouts"]) == (3, 6)
    assert ["line 1" in report["errors"][0], "line 3" in report["errors"][1]] == [True, True]
    assert report["notes"] == [
        "Rollouts with no action, which count only by value: 1.",
        "Rollouts where Shapley itself is an estimate: 1.",
        "Groups with too many subsets to measure interactions: 1.",
        "Rollouts whose reward is not the value of all actions: 1.",
    ]
    assert "Left out: " in run(path).stdout
    assert "nothing to audit" in run(write([conflicting])).stderr
    assert "--evaluator, --scorer" in run(write([group(action("a", ("d", 1)))])).stderr
    assert audit(write([additive(1, count=17)]))["example"]["subset_values"] is None


def replay(id, *tables):
    return json.dumps({"id": id, "rollouts": [{"subset_values": each} for each in tables]}).encode()


def test_the_reference_is_the_median_of_replays(audit, write):
    values = [0, 6, 6, 6, -1, 3, 3, 3] * 2
    replays = [replay("g", [0, -900, *values[2:]]), replay("g", values), b"", replay("g", values)]
    path = write([displacing(top_k=2), additive(0)])
    report = audit(path, "--reference", write([*replays, replay("other", None)], "replays"))
    reference = report["similarity"]["reference"]
    cosines = [each["estimate"] for each in [reference["median_cosine"], *reference["by_size"]]]
    assert cosines == pytest.approx([1] * 5)
    assert "Reference ids that match no group: 1." in report["notes"]
    report = audit(path, "--reference", write([replay("g", [-v for v in values])], "replays"))
    assert report["similarity"]["reference"]["median_cosine"]["estimate"] == pytest.approx(-1)
    assert report["recommendation"]["options"]["method"] == "broadcast"


def test_shapley_is_recommended_where_only_small_subsets_follow_the_reference(audit, write):
    groups = [additive(seed) for seed in range(5)]
    tables = [games.members(5) @ [a.values[0] for a in g.rollouts[0].actions] for g in groups]

    def advice():
        lines = [replay(g.id, table.tolist()) for g, table in zip(groups, tables, strict=True)]
        report = audit(write(groups), "--reference", write(lines, "replays"))
        trust = report["signal"]["loo"]["reference_cosine"]["estimate"]
        return report["recommendation"]["options"]["method"], pytest.approx(trust)

    assert advice() == ("loo", 1)
    for table in tables:
        table[games.members(5).sum(axis=1) == 4] *= -1
    assert advice() == ("shapley", -1)


def test_a_reference_is_credited_by_turn(audit, write, server):
    groups = [chain(seed, [0, 0, 1, 2, 2]) for seed in range(5)]
    with casi.Client(server.address) as client:
        full = (under(each, backend="pr_rerun", return_subset_values=True) for each in groups)
        lines = [
            replay(each.id, *(rollout.subset_values.tolist() for rollout in each.rollouts))
            for each in client.stream(full)
        ]
    signal = audit(write(groups), "--reference", write(lines, "replays"))["signal"]
    for method in ("shapley", "loo", "banzhaf", "singleton"):
        assert signal[method]["reference_cosine"]["estimate"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (replay("g", [0, 1]), "16 subset_values, not 2"),
        (replay("g", None, None), "2 rollouts"),
        (replay("g", None), "several groups have this id"),
    ],
)
def test_a_group_that_its_reference_does_not_fit_is_left_out(audit, write, line, cause):
    path = write([displacing(), displacing(), additive(0)])
    error = audit(path, "--reference", write([line], "replays"), exit_code=1)["errors"][0]
    assert "replays, line 1" in error
    assert cause in error


def test_an_unreadable_reference_is_refused(run, write):
    assert "line 2: Object missing" in run(EXAMPLE, "--reference", write([b"", b"{}"])).stderr
    assert "has no reference values" in run(EXAMPLE, "--reference", write([])).stderr


def test_trec_runs_give_trec_evals_ndcg(audit, tmp_path):
    rng = np.random.default_rng(0)
    found = [f"{t} Q0 d{d} 0 {rng.random()} a\n" for t in range(9) for d in range(20)]
    judged = [
        f"{t} 0 d{d} {rng.integers(-1, 3) * (t > 0)}\n" for t in range(8) for d in range(5, 30)
    ]
    for name, lines in {"a.run": found, "b.run": found[:60], "qrels": judged}.items():
        (tmp_path / name).write_text("".join(lines))
    report = audit(tmp_path / "a.run", tmp_path / "b.run", "--qrels", tmp_path / "qrels")
    theirs = (ir_measures.nDCG(gains={-1: 0}) @ 10).calc_aggregate(
        ir_measures.read_trec_qrels("".join(judged)), ir_measures.read_trec_run("".join(found))
    )
    assert report["mean_normalised_value"]["estimate"] == pytest.approx(theirs)
    assert (report["groups"], report["groups_without_reward"]) == (9, 2)
    assert [each["label"] for each in report["actions_by_position"]] == ["a.run", "b.run"]
    assert report["actions_by_position"][1]["empty"]["estimate"] == 6 / 9


@pytest.mark.parametrize(
    ("ranking", "qrels"),
    [
        ("1 Q0 a 2 1 x\n1 Q0 b 1 1 x\n", "1 0 b 1\n"),  # tied scores
        ("1\t7\t1\n1\t8\t2\n", "1\t0\t7\t1\n"),  # MS MARCO
        ('{"1": {"a": 2.0}}', "1 0 a 1\n"),  # ranx
    ],
)
def test_a_perfect_run_has_an_ndcg_of_one(audit, write, ranking, qrels):
    report = audit(write([ranking.encode()], "run"), "--qrels", write([qrels.encode()], "qrels"))
    assert report["mean_normalised_value"]["estimate"] == 1


@pytest.mark.parametrize(
    ("rankings", "qrels", "words"),
    [
        ([b"1 Q0 7.0 1 2 x", b"1 Q0 8.0 1 2 y"], b"1 0 7 1", "no document in common"),
        ([b"1 Q0 a 1 0.1 x\n1 Q0 b 2 0.5 x\n1 Q0 c 3 0.9 x"], b"1 0 a 1", "as distances do"),
    ],
)
def test_runs_that_would_mislead_get_no_verdict(run, write, rankings, qrels, words):
    runs = [write([ranking], f"r{number}") for number, ranking in enumerate(rankings)]
    outcome = run(*runs, "--qrels", write([qrels], "qrels"))
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert words in outcome.stderr


def test_a_scorer_is_called_once_for_each_candidate(audit, write, tmp_path):
    (tmp_path / "mine.py").write_text(EVALUATORS)
    path = write([displacing(top_k=2)])
    with CasiServer("--scorer", f"{tmp_path / 'mine.py'}:Scorer") as server:
        assert audit(path, "--dry-run", server=server)["most_evaluator_calls"] == 3
        report = audit(path, server=server)
    assert report["evaluator_calls"] == len((tmp_path / "mine.py.calls").read_text()) == 3
    assert report["calls_per_rollout"].items() >= {("shapley", 3), ("pr_filter", 2)}
    gains = {each["key"]: each["gain"] for each in report["example"]["candidates"]}
    assert gains == {"x": 20, "j": 6, "y": 0}


@pytest.mark.parametrize("evaluator", ["Gains", "Totals"])
def test_a_users_evaluator_is_called_no_more_than_a_dry_run_says(audit, write, tmp_path, evaluator):
    (tmp_path / "mine.py").write_text(EVALUATORS)
    calls = tmp_path / "mine.py.calls"
    path = write([displacing(), additive(0), additive(1, count=9)])
    with CasiServer("--evaluator", f"{tmp_path / 'mine.py'}:{evaluator}") as server:
        small = audit(write([displacing(), additive(0)], "small"), "--dry-run", server=server)
        most = audit(path, "--dry-run", server=server)["most_evaluator_calls"]
        assert not calls.exists()
        spent = 3 + 31 + 2  # the distinct pools, and two again to see if the values are random
        assert audit(tmp_path / "small", server=server)["evaluator_calls"] == spent
        assert small["most_evaluator_calls"] == len(calls.read_text()) == spent
        report = audit(path, "--explain", "g", server=server)
        assert len(calls.read_text()) == spent + report["evaluator_calls"] <= most
    gains = {each["key"]: each["gain"] for each in report["example"]["candidates"]}
    if evaluator == "Gains":
        assert gains == {"x": 4, "j": -1, "y": 0}
    else:
        assert gains == {"x": None, "j": None, "y": None}
        assert "pr_filter" not in report["similarity"]
        assert "Groups refused for pr_filter: 3" in report["notes"][-1]


@pytest.mark.parametrize("plugin", ["--scorer=Scorer", "--evaluator=Every"])
def test_a_small_cache_never_makes_an_audit_overspend(audit, write, tmp_path, monkeypatch, plugin):
    monkeypatch.setattr(passes, "_ALWAYS_SAMPLED", 1)
    monkeypatch.setattr(passes, "_PIECE_GROUPS", 40)
    (tmp_path / "mine.py").write_text(EVALUATORS)
    flag, name = plugin.split("=")
    lists = np.arange(60 * 4 * 3 * 100).reshape(60, 4, 3, 100)
    rollouts = [
        [casi.Rollout([casi.Action("", k, k % 101, k % 7) for k in each]) for each in own]
        for own in lists
    ]
    options = casi.Options(top_k=200 if flag == "--scorer" else None)
    path = write(casi.Group(own, query=f"{n}", options=options) for n, own in enumerate(rollouts))
    with CasiServer(flag, f"{tmp_path / 'mine.py'}:{name}", "--cache-bytes", "1MiB") as server:
        most = audit(path, "--dry-run", server=server)["most_evaluator_calls"]
        report = audit(path, server=server)
    assert report["evaluator_calls"] == len((tmp_path / "mine.py.calls").read_text()) <= most
    assert report["signal"]["loo"]["groups_moved"]["groups"] == 60
    # The first piece overflows the cache, and the later ones are made small enough.
    assert 20 <= report["signal"]["pr_filter"]["groups_moved"]["groups"] < 60
    assert "larger cache" in report["notes"][0]


def test_with_turns_an_evaluator_is_asked_only_about_each_turns_subsets(audit, write, tmp_path):
    (tmp_path / "mine.py").write_text(EVALUATORS)
    actions = [action("", (f"{i}", i, 1)) for i in range(12)]
    for i, each in enumerate(actions):
        each.turn = i // 3
    path = write([group(*actions)])
    with CasiServer("--evaluator", f"{tmp_path / 'mine.py'}:Every") as server:
        most = audit(path, "--dry-run", server=server)["most_evaluator_calls"]
        report = audit(path, server=server)
    assert report["evaluator_calls"] == most <= 4 * 7 + 4  # a few go to the check for noise
    assert report["calls_per_rollout"].items() >= {("shapley", 4 * 7), ("loo", 4 * 4)}
    assert (report["notes"], len(report["signal"])) == ([], 6)


def test_a_log_without_answers_is_audited_with_an_evaluator(audit, write, tmp_path):
    (tmp_path / "mine.py").write_text(EVALUATORS)
    with CasiServer("--evaluator", f"{tmp_path / 'mine.py'}:Reader") as server:
        judged = audit(LOG, "--column", "answers=", server=server)
        lines = (json.loads(each) | {"answers": "yes"} for each in LOG.read_text().splitlines())
        unanswerable = audit(write(json.dumps(each).encode() for each in lines), server=server)
    assert unanswerable["wasted_share"] == judged["wasted_share"]
    labelled = audit(LOG)
    assert judged["wasted_share"] == labelled["wasted_share"] == 93 / 126
    assert judged["agreement"] == pytest.approx(labelled["agreement"])
    assert judged["recommendation"]["code"] == "Shaper(client)"


def test_a_random_evaluator_is_remarked_on(audit, write, tmp_path):
    (tmp_path / "mine.py").write_text(EVALUATORS)
    with CasiServer("--evaluator", f"{tmp_path / 'mine.py'}:Random") as server:
        report = audit(write(map(additive, range(3))), server=server)
    assert "looks random" in report["notes"][0]


def test_a_named_evaluator_is_audited_and_recommended(audit, write, tmp_path):
    (tmp_path / "mine.py").write_text(EVALUATORS)
    mine, path = tmp_path / "mine.py", write([additive(0, count=9)])
    flags = ["--scorer", f"a={mine}:Scorer", "--evaluator", f"b={mine}:Gains"]
    with CasiServer(*flags, "--default-evaluator", "a") as server:
        report = audit(path, "--evaluator", "b", server=server)
    assert report["recommendation"]["options"]["evaluator"] == "b"
    assert "top_k" not in report["recommendation"]["options"]
    assert (report["errors"], "Gains" in report["evaluator"]) == ([], True)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_the_page_loads_nothing(run, write, tmp_path):
    text = '"><script>alert(1)</script><img src=x>{{7*7}}\x1b[2J[red]'
    twin = action(text, (text, 1, 1))
    hostile = group(twin, twin, casi.Action(), id=text)
    hostile.query = text
    path = write([hostile, json.dumps({"id": text, text: 1}).encode()])
    shown = run(path, "--html", tmp_path / "page.html").stdout
    assert shown.replace("\n", "").isprintable()
    assert r"\x1b[2J[red]" in shown
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.text.count(text) > 5
    assert not page.tags & {"script", "img"}
    assert {value for name, value in page.attributes if name in ("href", "src")} == {"data:,"}


def test_half_a_surrogate_pair_spoils_only_its_group(audit, write):
    broken = json.loads(group_to_json(additive(1))) | {"id": "\ud800", "options": {"\ud800": 1}}
    lines = [json.dumps(each).encode() for each in (broken, broken | {"options": {}})]
    report = audit(write([*lines, additive(0)]), exit_code=1)
    assert (report["groups"], len(report["errors"])) == (1, 2)


def test_a_page_that_cannot_be_saved_is_refused_first(run, tmp_path):
    outcome = run(EXAMPLE, "--html", tmp_path / "missing" / "page.html")
    assert outcome.exit_code == 2
    assert "cannot write" in outcome.stderr


def test_the_guides_commands_run_and_print_what_it_shows(server, tmp_path):
    guide = (EXAMPLE.parents[1] / "docs/guides/audit.md").read_text()
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["sh", "-ec", "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL))],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "CASI_SERVER": server.address},
        text=True,
    )
    assert re.search(r"```text\n(.*?)```", guide, re.DOTALL)[1] in printed
    assert "follows your reference" in printed
