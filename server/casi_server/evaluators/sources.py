"""A rollout's candidates as a user's evaluator or scorer sees them, and digests of what it sees."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from casi_server.credit.snapshot import DIGEST_BYTES, Attachments, Item, digest
from casi_server.credit.subsets import Indexes
from casi_server.evaluators.questions import Identity, Source
from casi_server.requests.reader import Rollout


class KeyDigests(dict[str, bytes]):
    """Remembers digests, since a group's rollouts share most of their keys."""

    def __missing__(self, key: str) -> bytes:
        self[key] = digest(key.encode())
        return self[key]


def read_source(
    rollout: Rollout, entries: Indexes, key_digests: KeyDigests, *, with_values: bool
) -> tuple[Source, NDArray[np.uint8]]:
    """The candidates at `entries`, and for each a row of bytes that differs if it does."""
    snapshot = rollout.snapshot
    listed = snapshot.decoded_keys()
    keys = [listed[entry] for entry in entries.tolist()]
    digests = np.frombuffer(b"".join(map(key_digests.__getitem__, keys)), np.uint8)
    records = [digests.reshape(-1, DIGEST_BYTES)]
    values = None
    if with_values and snapshot.values is not None:
        values = snapshot.values[entries] + 0.0  # -0.0 is the same value as 0.0
        records.append(values.view(np.uint8).reshape(-1, 8))

    def attached(attachments: Attachments[Item] | None) -> list[Item] | None:
        if attachments is None:
            return None
        # Some of a candidate's entries may leave it out; the others agree.
        given = np.flatnonzero(attachments.indexes >= 0).tolist()
        by_key = dict(zip([listed[i] for i in given], attachments.indexes[given], strict=True))
        indexes = [by_key.get(key, -1) for key in keys]
        records.append(attachments.digests[indexes])
        return [attachments.items[index] for index in indexes]

    texts, payloads = attached(snapshot.texts), attached(snapshot.payloads)
    source = Source(rollout.prompt.query, rollout.prompt.context, keys, values, texts, payloads)
    return source, np.concatenate(records, axis=1)


def key_maker(identity: Identity, rollout: Rollout, source: Source) -> Callable[[Any], bytes]:
    """Makes store keys from rows of records. Those of one query share their first 8 bytes."""
    columns = bytes(column is None for column in (source.values, source.texts, source.payloads))
    scope = hashlib.sha256(identity.digest + rollout.prompt.digest + columns).digest()

    def key(records: Any) -> bytes:
        return scope[:8] + xxh3_128_digest(scope + xxh3_128_digest(records))

    return key
