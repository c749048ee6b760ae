"""Hosts a user's evaluator or scorer: loads it, runs it, and carries calls to it."""
