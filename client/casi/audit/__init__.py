"""What casi would do for some data, and which options to train with: see docs/audit.md.

`passes` asks the server for every rule's credits, and `rollouts` lays them out as arrays. `waste`,
`rewards`, `measures` and `interactions` take figures from those, and `recommendation` decides.
`report` runs it all, and `tables` and `page` show the result.
"""
