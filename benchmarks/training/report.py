"""Tables in Markdown. Curves are held-out rewards by (seeds, checkpoints)."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import stats

SHARE_OF_GAIN = 0.9


def final(curves: np.ndarray) -> np.ndarray:
    """Each seed's mean over the last three checkpoints."""
    return curves[:, -3:].mean(axis=1)


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds, and the half-width of its 95% t interval."""
    return values.mean(axis=0), stats.sem(values, axis=0) * stats.t.ppf(0.975, len(values) - 1)


def gain(curves: np.ndarray) -> float:
    return final(curves).mean() - curves[:, 0].mean()


def level(grpo: np.ndarray) -> float:
    """The reward at which a policy has made 90% of GRPO's gain."""
    return grpo[:, 0].mean() + SHARE_OF_GAIN * gain(grpo)


def steps_to(reward: float, curves: np.ndarray, steps: Sequence[float]) -> float:
    """Where the mean curve first rises to `reward`, between checkpoints, or else infinity."""
    mean = curves.mean(axis=0)
    for after in range(1, len(mean)):
        if mean[after - 1] < reward <= mean[after]:
            around = slice(after - 1, after + 1)
            return float(np.interp(reward, mean[around], steps[around]))
    return math.inf


def times_sooner(curves: np.ndarray, grpo: np.ndarray, steps: Sequence[float]) -> float:
    """GRPO's steps to 90% of its gain, over the rule's. It is NaN if GRPO gained nothing."""
    if gain(grpo) <= 0:
        return math.nan
    return steps_to(level(grpo), grpo, steps) / steps_to(level(grpo), curves, steps)


def difference(curves: np.ndarray, others: np.ndarray) -> str:
    """In final reward, paired by seed. A loss beyond its interval is in bold."""
    mean, margin = interval(final(curves) - final(others))
    text = f"{mean:+.3f} ± {margin:.3f}"
    return f"**{text}**" if mean + margin < 0 else text


def speed(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio > 0 else "never" if ratio == 0 else "no gain to reach"


def against(curves: np.ndarray, grpo: np.ndarray, steps: Sequence[float]) -> str:
    return f"{difference(curves, grpo)}, {speed(times_sooner(curves, grpo, steps))}"


def baseline(grpo: np.ndarray, steps: Sequence[float]) -> str:
    reached = steps_to(level(grpo), grpo, steps)
    return f"{grpo[:, 0].mean():.3f} to {final(grpo).mean():.3f}, {reached:.0f} steps"


def table(rows: Iterable[Sequence[str]]) -> str:
    """The first row is the headings."""
    headings, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [headings, ["---"] * len(headings), *body])
