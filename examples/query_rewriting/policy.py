"""A small policy that writes five rewrites of a query, one keep-or-drop token for each word."""

import numpy as np

REWRITES = 5
# The untrained policy paraphrases: it keeps most of the query's words, and adds a few others.
KEEP, ADD = 0.75, 0.1


class Policy:
    """Logistic in a word's features. Each rewrite has its own weights, so they can specialise."""

    def __init__(self, features, learning_rate):
        self.weights = np.zeros((REWRITES, features))
        self._learning_rate = learning_rate
        self._moments = np.zeros((2, *self.weights.shape))
        self._steps = 0

    def probabilities(self, task):
        """(rewrites, words)."""
        start = np.where(task.in_query, KEEP, ADD)
        logits = np.log(start / (1 - start)) + self.weights @ task.features.T
        return 1 / (1 + np.exp(-logits))

    def sample(self, task, rollouts, rng):
        """(rollouts, rewrites, words) flags."""
        probabilities = self.probabilities(task)
        return rng.random((rollouts, *probabilities.shape)) < probabilities

    def gradient(self, task, rewrites, advantages):
        """The policy gradient, where a rewrite's tokens have its advantage (rollouts, rewrites)."""
        per_token = advantages[:, :, None] * (rewrites - self.probabilities(task))
        return per_token.mean(axis=0) @ task.features

    def ascend(self, gradient):
        """One step of Adam."""
        self._steps += 1
        decay = np.array([0.9, 0.999])[:, None, None]
        self._moments = decay * self._moments + (1 - decay) * np.array([gradient, gradient**2])
        mean, square = self._moments / (1 - decay**self._steps)
        self.weights += self._learning_rate * mean / (np.sqrt(square) + 1e-8)
