"""Where values come from: the built-in evaluator, or a user's evaluator or scorer."""
