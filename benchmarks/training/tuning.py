"""The search for GRPO's learning rates and for the recommended settings, on seeds of its own."""

import numpy as np
from scipy import integrate

from benchmarks.training import report
from benchmarks.training.experiment import FIRST_TUNING_SEED, Experiment
from benchmarks.training.rules import GRPO, Rule, rerun
from benchmarks.training.tasks import TASKS
from benchmarks.training.training import checkpoints

FOR_PARALLEL_SEARCHES = [
    *(
        Rule(rerun("loo", beta, kappa))
        for beta, kappa in [(1, 1), (2, 1), (4, 1), (16, 1), (2, 3), (4, 10)]
    ),
    *(Rule(rerun("loo", beta, kappa, baseline="group")) for beta, kappa in [(2, 3), (4, 10)]),
    *(Rule(rerun("shapley", 2), lean=lean) for lean in (4, 16)),
]
FOR_TURNS = [
    *(
        Rule(rerun("shapley", beta, kappa), turns=True)
        for beta, kappa in [(1, 1), (0.5, 3), (1, 3), (2, 3), (4, 3), (2, 10)]
    ),
    Rule(rerun("shapley", 1, 3, baseline="rollout"), turns=True),
    Rule(rerun("loo", 2, 3)),
]


def seeds(count: int) -> range:
    return range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + count)


def rates(experiment: Experiment, names: list[str]) -> str:
    """GRPO's final reward at the task's rate, and at half and twice that."""
    rows = [["Task", "Rate", "At half", "At the rate", "At twice"]]
    for name in names:
        if TASKS[name].answer_only:  # GRPO reads no labels, so to it this is the same task as hops
            continue
        rate = TASKS[name].rate
        runs = [experiment.curves(name, GRPO, seeds(3), rate * each) for each in (0.5, 1, 2)]
        rows.append([name, f"{rate:g}", *(f"{report.final(each).mean():.3f}" for each in runs)])
    return report.table(rows)


def settings(experiment: Experiment, names: list[str]) -> str:
    """Each setting's lead over GRPO as a share of GRPO's gain, averaged over tasks of one kind."""
    in_turns, steps = TASKS[names[0]].in_turns, checkpoints(experiment.steps)
    tuning_seeds = seeds(3 if in_turns else 2)
    baselines = [experiment.curves(name, GRPO, tuning_seeds) for name in names]
    rows = [["Setting", "Final lead", "Lead over the whole curve", "Median times sooner"]]
    for rule in FOR_TURNS if in_turns else FOR_PARALLEL_SEARCHES:
        runs = [experiment.curves(name, rule, tuning_seeds) for name in names]
        pairs = list(zip(runs, baselines, strict=True))
        leads = np.vstack([(curves - grpo) / report.gain(grpo) for curves, grpo in pairs])
        whole = integrate.trapezoid(leads.mean(axis=0), steps) / experiment.steps
        sooner = np.median([report.times_sooner(*pair, steps) for pair in pairs])
        rows.append(
            [
                rule.label,
                f"{report.final(leads).mean():+.1%}",
                f"{whole:+.1%}",
                report.speed(sooner),
            ]
        )
    return report.table(rows)
