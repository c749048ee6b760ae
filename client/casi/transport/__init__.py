"""Carries encoded groups to the servers and their answers back, through faults.

`window` keeps one caller's groups in order. `chunks` sends a few at a time as one short call, on
the `channels` that reach the replicas. `session` holds all of it for one client.

Ctrl-C can stop the caller's thread between any two steps, even with one of gRPC's or `threading`'s
locks taken. So that thread never calls gRPC, and waits only on a `SimpleQueue` of its own. Nor
may it be left to free a call, because a Ctrl-C that came during the call's finalizer would be lost.
"""
