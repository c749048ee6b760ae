"""The names of our keys. The part in braces is the hash tag, which picks a cluster's slot."""

from __future__ import annotations

import functools

from casi_server.store.cache import Page

# Raise it when an entry's bytes change meaning. The old entries expire.
_ENTRY_FORMAT = 2

# A command's keys must share a slot. With few tags a batch is few commands, and with one in each
# sixteenth of the slots the nodes get like shares.
ENTRY_TAGS = "u0 qp dj wz d2 pv uh iy ly h9 uv q6 9s qn dt ha".split()  # noqa: SIM905
SHARDS = len(ENTRY_TAGS)

# These never expire, so later releases must keep opening them. One script uses them all.
RECORDS, CHANGES, RECEIPTS, DEADLINES = BUDGET_KEYS = tuple(
    f"casi:{{budgets}}:1:{name}" for name in ("records", "changes", "receipts", "deadlines")
)

# One in every slot that we use. They are never written.
PROBES = tuple(f"casi:{{{tag}}}:probe" for tag in ("budgets", *ENTRY_TAGS))


@functools.lru_cache(maxsize=1024)
def shard_names(page: Page, shard: int) -> tuple[bytes, bytes]:
    """The current hash and the previous one. A page that is not shared has only shard 0."""
    tag = ENTRY_TAGS[(page.digest[0] + shard) % SHARDS]
    name = f"casi:{{{tag}}}:{_ENTRY_FORMAT}:{page.tier}:{page.digest.hex()}"
    return name.encode(), f"{name}:previous".encode()


def heartbeat_name(replica: bytes) -> bytes:
    return f"casi:{{{ENTRY_TAGS[0]}}}:{_ENTRY_FORMAT}:replica:".encode() + replica
