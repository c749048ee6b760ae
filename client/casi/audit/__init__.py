"""Whether Shapley credit is worth its calls on some data: see docs/audit.md.

`passes` asks the service for every rule's credits, `measures` compares them rollout by rollout,
`report` summarises over groups, and `tables` and `page` lay the report out.
"""
