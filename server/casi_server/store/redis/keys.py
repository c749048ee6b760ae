"""The names of our keys. The part in braces is the hash tag, which picks a cluster's slot."""

from __future__ import annotations

from binascii import hexlify
from collections.abc import Sequence
from typing import get_args

from casi_server.store.contract import Tier

# Raise it when an entry's bytes change meaning. The old entries expire.
_ENTRY_FORMAT = 1

# A command's keys must share a slot. With few tags a batch is few commands, and with one in each
# sixteenth of the slots the nodes get like shares.
ENTRY_TAGS = "u0 qp dj wz d2 pv uh iy ly h9 uv q6 9s qn dt ha".split()  # noqa: SIM905
_PREFIXES = {
    tier: [f"casi:{{{tag}}}:{_ENTRY_FORMAT}:{tier}:".encode() for tag in ENTRY_TAGS]
    for tier in get_args(Tier)
}

# These never expire, so later releases must keep opening them. One script uses them all.
RECORDS, CHANGES, RECEIPTS, DEADLINES = BUDGET_KEYS = tuple(
    f"casi:{{budgets}}:1:{name}" for name in ("records", "changes", "receipts", "deadlines")
)

# One in every slot that we use. They are never written.
PROBES = tuple(f"casi:{{{tag}}}:probe" for tag in ("budgets", *ENTRY_TAGS))


def entry_names(tier: Tier, keys: Sequence[bytes]) -> list[bytes]:
    prefixes, count = _PREFIXES[tier], len(ENTRY_TAGS)
    return [prefixes[key[0] % count] + hexlify(key) for key in keys]
