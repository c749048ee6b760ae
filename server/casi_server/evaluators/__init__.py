"""Three kinds of evaluator behind one contract: built in, a user's, and built in on a scorer."""
