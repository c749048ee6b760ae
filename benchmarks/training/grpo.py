"""What both benchmarks' training loops are made of: one Adam update a step, with no KL term."""

import numpy as np

CHECKPOINTS = np.array([0, 2, 4, 7, 10, 15, 20, 26, 33, 42, 52, 64, 80, 90, 100]) / 100
"""Shares of a run. They are closest where the reward rises fastest."""

Weights = dict[str, np.ndarray]


def checkpoints(steps: int) -> list[int]:
    return sorted({round(share * steps) for share in CHECKPOINTS})


def standardised(rewards: np.ndarray) -> np.ndarray:
    """GRPO's advantages, for a group along the last axis."""
    centred = rewards - rewards.mean(axis=-1, keepdims=True)
    return centred / (centred.std(axis=-1, keepdims=True) + 1e-6)


class Adam:
    DECAYS = 0.9, 0.99

    def __init__(self, weights: Weights, rate: float) -> None:
        self._weights, self._rate, self._steps = weights, rate, 0
        self._moments = {
            name: np.zeros((2, *each.shape), each.dtype) for name, each in weights.items()
        }

    def ascend(self, gradient: Weights) -> None:
        self._steps += 1
        first, second = (1 - decay**self._steps for decay in self.DECAYS)
        for name, (mean, square) in self._moments.items():
            mean += (1 - self.DECAYS[0]) * (gradient[name] - mean)
            square += (1 - self.DECAYS[1]) * (gradient[name] ** 2 - square)
            self._weights[name] += self._rate * (mean / first) / (np.sqrt(square / second) + 1e-8)
