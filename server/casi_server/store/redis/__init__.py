"""The cache and the budgets in Redis. Imported only when there is a Redis to use."""
