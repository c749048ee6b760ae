"""Shapley credit for a rollout that has too many subsets to value them all."""
