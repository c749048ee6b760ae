"""What outlives a request: cached values, and budgets."""
