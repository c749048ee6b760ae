"""Carries encoded groups to replicas and their answers back, through faults.

`window` keeps one caller's groups in order. `exchange` is the queue between callers and replicas.
`replicas` finds the replicas and keeps a stream open to each. `session` holds them for one client.
"""
