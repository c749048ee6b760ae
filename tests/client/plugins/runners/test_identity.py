import pytest

from casi import EvaluatorError
from casi.plugins.runners.base import describe
from casi.v1.evaluator_pb2 import Declaration

PLAIN = {"name": "auction", "version": "1"}


def test_all_that_can_change_an_answer_changes_the_label_and_the_digest():
    changes = {
        "name": "other",
        "version": "2",
        "revision": "abc",
        "depth": 10,
        "tolerance": 0,
        "ignores_query": True,
        "ignores_context": True,
        "provides_rank_score": True,
        "provides_value": True,
        "cache_ttl_seconds": 600,
    }
    changes["unversioned"] = True
    transport = {"max_batch_size", "max_request_bytes", "accepts_packed", "version_changes"}
    assert {*changes, *transport} == set(Declaration.DESCRIPTOR.fields_by_name)
    identities = [describe("evaluator", Declaration(**PLAIN), repeats) for repeats in (1, 3)]
    for field, value in changes.items():
        kind = "scorer" if field.startswith("provides") else "evaluator"
        identities.append(describe(kind, Declaration(**PLAIN | {field: value}), 1))
    assert len({each.digest for each in identities}) == len(identities)
    assert len({each.label for each in identities}) == len(identities)


def test_the_batch_size_keeps_the_identity_and_so_the_cache():
    limited = describe("evaluator", Declaration(**PLAIN, max_batch_size=8), 1)
    assert limited == describe("evaluator", Declaration(**PLAIN), 1)


def test_defaults_and_digest_are_pinned():
    """Replicas of different releases share a cache, and clients remember the label."""
    identity = describe("evaluator", Declaration(**PLAIN), 1)
    assert (identity.label, identity.depth, identity.tolerance) == (
        "auction@1+8f619820",
        None,
        1e-6,
    )
    assert (identity.uses_query, identity.uses_context) == (True, True)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("evaluator", {"version": ""}, "must state its name and its version"),
        ("evaluator", {"tolerance": float("nan")}, "tolerance"),
        ("evaluator", {"tolerance": -1}, "tolerance"),
        ("evaluator", {"provides_value": True}, "--scorer"),
        ("scorer", {}, "--evaluator"),
    ],
)
def test_an_unusable_declaration_is_refused(kind, fields, message):
    with pytest.raises(EvaluatorError, match=message):
        describe(kind, Declaration(**PLAIN | fields), 1)
