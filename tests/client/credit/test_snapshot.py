import hashlib
import struct
from dataclasses import replace

import pytest
import xxhash

import casi

ACTIONS = [
    casi.Action("first", ["a", "é"], [2, 1], [0.5, 3], texts=["alpha", None]),
    casi.Action("second", [7], [4], [-1], texts=["seven"]),
]


@pytest.fixture(scope="module")
def fingerprint(server):
    def last_fingerprint(*snapshots, **fields):
        group = casi.Group([casi.Rollout(actions, 0) for actions in snapshots], **fields)
        return client.assign(group).rollouts[-1].fingerprint

    with casi.Client(server.address) as client:
        yield last_fingerprint


def test_the_fingerprint_is_the_documented_digest(fingerprint):
    encoding = b"".join(
        [
            b"casi/1",
            struct.pack("<BQI2I", 0b0111, 0, 2, 2, 1),
            "a\0é\0007\0".encode(),
            struct.pack("<6d", 2, 1, 4, 0.5, 3, -1),
            *(hashlib.sha256(text).digest()[:16] for text in (b"alpha", b"", b"seven")),
        ]
    )
    assert fingerprint(ACTIONS) == xxhash.xxh3_128_hexdigest(encoding)


def test_the_group_and_the_labels_are_no_part_of_it(fingerprint):
    neighbour = [casi.Action("", ["z"], [1], [1], texts=["seven"], payloads=[b"z"])]
    relabelled = [replace(action, key="other") for action in ACTIONS]
    options = casi.Options(fusion="rrf")
    assert fingerprint(neighbour, relabelled, query="q", options=options) == fingerprint(ACTIONS)


def test_every_difference_in_the_snapshot_changes_it(fingerprint):
    first, second = ACTIONS
    changes = {"keys": [8], "rank_scores": [5], "values": [1], "texts": [""], "payloads": [b"p"]}
    snapshots = [
        ACTIONS,
        [second, first],
        [first, second, casi.Action()],
        [casi.Action("", ["a", "é", 7], [2, 1, 4], [0.5, 3, -1], texts=["alpha", None, "seven"])],
        [casi.Action("", ["ab", "c"], [1, 1], [1, 1])],
        [casi.Action("", ["a", "bc"], [1, 1], [1, 1])],
        *([first, replace(second, **{name: column})] for name, column in changes.items()),
    ]
    assert len({fingerprint(actions) for actions in snapshots}) == len(snapshots)
