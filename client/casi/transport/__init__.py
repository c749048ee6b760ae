"""Carries encoded groups to the servers and their answers back, through faults.

`window` keeps one caller's groups in order. `exchange` gathers groups into calls, and decides what
is resent. `sender` makes those calls, on the channels that `replicas` keeps open.
`session` holds all of it for one client.
"""
