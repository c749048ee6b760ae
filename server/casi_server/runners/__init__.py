"""The places where a user's evaluator or scorer runs."""
