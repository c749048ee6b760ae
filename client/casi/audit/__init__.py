"""Which options to train with on some data, and what they cost: see docs/audit.md.

`passes` asks the server for every rule's credits, `rollouts` lays them out as arrays, `measures`
and `interactions` take figures from those, and `recommendation` decides. `report` runs it all, and
`tables` and `page` show the result.
"""
