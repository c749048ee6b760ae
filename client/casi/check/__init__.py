"""Tries an evaluator or scorer before a run, as `casi check` does: see docs/evaluators.md."""
