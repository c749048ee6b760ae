"""The learning curves of GRPO, the default rule and the recommended setting."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.training import report
from benchmarks.training.tasks import TASKS

SHOWN = "split-rrf", "real-ranker", "hops"
GREY, ORANGE, BLUE = "#555555", "#e69f00", "#0060c0"


def learning_curves(
    results: report.Results, steps: Sequence[int], caption: str, path: Path
) -> None:
    names = [name for name in SHOWN if name in results] or list(results)
    figure, [panels] = plt.subplots(
        1, len(names), figsize=(11, 4), squeeze=False, layout="constrained"
    )
    for axes, name in zip(panels, names, strict=True):
        _panel(axes, name, results[name], steps)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False, fontsize=12)
    figure.supxlabel(caption, fontsize=10, color=GREY, parse_math=False)
    figure.savefig(path, dpi=130)


def _panel(axes: plt.Axes, name: str, curves: dict[str, np.ndarray], steps: Sequence[int]) -> None:
    task, grpo = TASKS[name], curves["grpo"]
    best = curves.get("by-turn" if task.in_turns else "loo")
    for label, colour, width, runs in [
        ("casi, recommended setting", BLUE, 2.5, best),
        ("casi, the paper's rule", ORANGE, 1.5, curves.get("default")),
        ("plain GRPO", GREY, 2, grpo),
    ]:
        if runs is not None:
            axes.plot(steps, runs.mean(axis=0), color=colour, linewidth=width, label=label)

    level = report.level(grpo)
    axes.axhline(level, color=GREY, linewidth=0.8, linestyle=":")
    if best is not None and report.times_sooner(best, grpo, steps) > 0:
        reached = [report.steps_to(level, runs, steps) for runs in (best, grpo)]
        axes.scatter(reached, [level] * 2, color=[BLUE, GREY], edgecolors="white", s=70, zorder=3)
        words = f"95% of GRPO's gain in\n{reached[0]:.0f} steps, not {reached[1]:.0f}"
        axes.text(0.97, 0.05, words, transform=axes.transAxes, ha="right", color=BLUE, fontsize=12)
    reward = "success rate" if task.in_turns else "DCG@10"
    axes.set(
        title=task.title, xlabel="Training step", ylabel=f"Held-out {reward}", xlim=(0, steps[-1])
    )
    axes.spines[["top", "right"]].set_visible(False)
