"""The agent's learning curves, under GRPO and under casi with no options given."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.training import report

TITLES = {
    ("plain", "answers"): "Only the answers are known",
    ("plain", "gold"): "Gold passages are known",
    ("plain", "lists"): "Some pages list every answer",
}
GREY, ORANGE, BLUE = "#555555", "#e69f00", "#0060c0"
LINES = {
    "tool": ("casi", BLUE, 2.5),
    "grpo": ("plain GRPO", GREY, 2),
    "trusting": ("casi with trust fixed at 1", ORANGE, 1.5),
}
Curves = dict[str, np.ndarray]


def learning_curves(
    curves: dict[tuple[str, str], Curves], steps: Sequence[int], folder: Path
) -> None:
    shown = [row for row in TITLES if row in curves]
    if not shown:
        return
    figure, [panels] = plt.subplots(
        1, len(shown), figsize=(11, 4), squeeze=False, sharey=True, layout="constrained"
    )
    for axes, row in zip(panels, shown, strict=True):
        _panel(axes, curves[row], steps, is_misleading=row[1] == "lists")
        axes.set(title=TITLES[row], xlabel="Training step", xlim=(0, steps[-1]))
    panels[0].set_ylabel("Held-out reward")
    legend = panels[-1].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False, fontsize=12)
    caption = (
        f"A small search agent on the {folder.name} questions, with BM25 and a simulated reader. "
        f"Means of {len(curves[shown[0]]['grpo'])} seeds, at GRPO's best learning rate."
    )
    figure.supxlabel(caption, fontsize=10, color=GREY, parse_math=False)
    figure.savefig(folder / "learning-curves.png", dpi=130)


def _panel(axes: plt.Axes, curves: Curves, steps: Sequence[int], is_misleading: bool) -> None:
    for rule, (label, colour, width) in LINES.items():
        if rule in curves and (is_misleading or rule != "trusting"):
            axes.plot(steps, curves[rule].mean(axis=0), color=colour, linewidth=width, label=label)
    axes.spines[["top", "right"]].set_visible(False)
    if is_misleading or "tool" not in curves:
        return
    level = report.level(curves["grpo"])
    reached = [report.steps_to(level, curves[rule], steps) for rule in ("tool", "grpo")]
    axes.axhline(level, color=GREY, linewidth=0.8, linestyle=":")
    axes.scatter(reached, [level] * 2, color=[BLUE, GREY], edgecolors="white", s=70, zorder=3)
    words = f"90% of GRPO's gain in\n{reached[0]:.0f} steps, not {reached[1]:.0f}"
    axes.text(0.97, 0.05, words, transform=axes.transAxes, ha="right", color=BLUE, fontsize=12)
