"""The comparison's table and plot. Rewards are (seeds, checkpoints, held-out queries)."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

RESAMPLES = 2000
HEADINGS = [
    "Policy",
    "Final DCG@10",
    "Final, less broadcast's",
    "Whole curve, less broadcast's",
    "Steps to broadcast's final",
    "Evaluator calls a run",
]


def over_seeds(values):
    """The mean along the first axis, and the half-width of its 95% t interval."""
    return values.mean(axis=0), stats.sem(values, axis=0) * stats.t.ppf(0.975, len(values) - 1)


def paired_interval(differences):
    """A 95% interval for the mean of (seeds, queries) differences, resampling both."""
    rng = np.random.default_rng(0)
    means = [
        differences[np.ix_(*(rng.integers(n, size=n) for n in differences.shape))].mean()
        for _ in range(RESAMPLES)
    ]
    return np.percentile(means, [2.5, 97.5])


def difference(differences):
    low, high = paired_interval(differences)
    return f"{differences.mean():+.3f} [{low:+.3f}, {high:+.3f}]"


def steps_to_reach(curve, target, checkpoints):
    """The first checkpoint at which the mean curve is at least `target`, or None."""
    reached = np.flatnonzero(curve >= target)
    return int(checkpoints[reached[0]]) if len(reached) else None


def table(rewards, calls, checkpoints):
    """Markdown. `rewards` and `calls` are by method."""
    baseline = rewards["broadcast"]
    target = baseline.mean(axis=(0, 2))[-1]

    def cells(final):
        mean, margin = over_seeds(final.mean(axis=1))
        return [f"{mean:.3f} ± {margin:.3f}", difference(final - baseline[:, -1])]

    rows = [HEADINGS, ["---"] * len(HEADINGS), ["untrained", *cells(baseline[:, 0]), "", "", ""]]
    for method, runs in rewards.items():
        curve = difference((runs - baseline)[:, 1:].mean(axis=1))
        steps = steps_to_reach(runs.mean(axis=(0, 2)), target, checkpoints)
        reached = "not reached" if steps is None else str(steps)
        rows.append([method, *cells(runs[:, -1]), curve, reached, f"{calls[method]:,.0f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(rewards, checkpoints, title, path):
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for (method, runs), marker in zip(rewards.items(), "os^D", strict=True):
        mean, margin = over_seeds(runs.mean(axis=2))
        [line] = axes.plot(checkpoints, mean, marker=marker, markersize=4, label=method)
        axes.fill_between(
            checkpoints, mean - margin, mean + margin, color=line.get_color(), alpha=0.12, lw=0
        )
    final = rewards["broadcast"][:, -1].mean()
    axes.axhline(final, color="grey", linestyle=":", label="broadcast's final reward")
    axes.set(xlabel="Step", ylabel="Held-out DCG@10 (95% interval over seeds)")
    axes.set_title(title, parse_math=False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)
