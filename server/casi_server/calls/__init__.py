"""Calls to a user's evaluator or scorer: cached, made once, batched and paid for."""
