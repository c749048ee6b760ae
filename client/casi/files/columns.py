"""Which column of a table holds which field of a group."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from casi.errors import InvalidInputError

Names = str | Sequence[str] | None
Columns = Mapping[str, Names]
"""For each field that is not in a column of its own name: its column, several, or None."""

REQUIRED = ("group", "rollout", "action", "key")
LABELS = (*REQUIRED, "query", "text", "payload")
NUMBERS = ("rank_score", "distance", "rank", "value", "turn", "advantage", "reward")
FIELDS = (*LABELS, *NUMBERS, "context")

# Without these fields a table still gives results, but other ones. So a column with one of the
# field's words in its name is not passed over in silence.
_TELLING_WORDS = {
    "rank_score": {"score", "scores", "rankscore", "similarity", "distance", "distances"},
    "turn": {"turn"},
    "advantage": {"adv", "advantage", "advantages"},
}
_HOW = "with --column {0}=NAME, or in Python {0}=NAME"
_HOW_NOT = "with --column {0}=, or in Python {0}=None"


def choose_columns(given: Columns, header: Sequence[str]) -> dict[str, list[str]]:
    """The columns of each field that the table has. Case and spacing need not match."""
    check_fields(given)
    chosen = {
        field: [_require(name, field, header) for name in _listed(names)]
        for field, names in given.items()
        if names != field
    }
    # Logs often call an action's own text `query`, and a candidate's label `reward`.
    taken = {name for field, names in chosen.items() if field != "group" for name in names}
    for field in (*LABELS, *NUMBERS):
        name = None if field in chosen else _find(field, header)
        if name is not None and (name not in taken or field in REQUIRED):
            chosen[field] = [name]
        elif field in REQUIRED and field not in chosen:
            raise _missing(field, field, header)
    _choose_score_or_distance(chosen, given)
    _refuse_overlooked_columns(chosen, header)
    return {field: names for field, names in chosen.items() if names}


def check_fields(given: Columns) -> None:
    for field, names in given.items():
        if field not in FIELDS:
            raise InvalidInputError(f"{field!r:.80} is none of the fields {', '.join(FIELDS)}")
        count = len(_listed(names))
        if not count and field in ("action", "key"):
            raise InvalidInputError(f"the {field} needs a column")
        if count > 1 and field not in (*REQUIRED, "context"):
            raise InvalidInputError(f"the {field} takes one column, not {count}")


def used_columns(chosen: Mapping[str, list[str]]) -> list[str]:
    return list({name: None for names in chosen.values() for name in names})


def count_known(given: Columns, cells: Sequence[str]) -> int:
    """How many of the cells are names that we look for, as a header's are."""
    wanted = {_plain(name) for field in FIELDS for name in _listed(given.get(field, field))}
    return len(wanted & set(map(_plain, cells)))


def _choose_score_or_distance(chosen: dict[str, list[str]], given: Columns) -> None:
    """Where a table has both, the score is a reranker's, and counts unless the user says not."""
    if chosen.get("distance") and ("rank_score" not in chosen or given.get("distance")):
        if given.get("rank_score"):
            raise InvalidInputError("give a column for either the rank_score or the distance")
        chosen["rank_score"] = []
    else:
        chosen.pop("distance", None)
    for name in chosen.get("rank_score", ()):
        if _plain(name).strip("_s") == "distance":
            raise InvalidInputError(
                f"a higher rank_score must be better: give {name!r} as the distance instead"
            )


def _refuse_overlooked_columns(chosen: dict[str, list[str]], header: Sequence[str]) -> None:
    used = used_columns(chosen)
    for field, words in _TELLING_WORDS.items():
        for name in header:
            is_telling = words & set(re.findall("[a-z]+", name.lower()))
            if is_telling and field not in chosen and name not in used:
                raise InvalidInputError(
                    f"there is no column {field!r}, but there is {name!r:.80}. Use it "
                    f"{_HOW.format(field)}; or go without {_HOW_NOT.format(field)}"
                )


def _require(name: str, field: str, header: Sequence[str]) -> str:
    found = _find(name, header)
    if found is None or (field == "context" and found != name):  # evaluators look it up by name
        raise _missing(name, field, header)
    return found


def _find(name: str, header: Sequence[str]) -> str | None:
    exact = [each for each in header if each == name]
    found = exact or [each for each in header if _plain(each) == _plain(name)]
    if len(found) > 1:
        raise InvalidInputError(f"{len(found)} columns are called {name!r:.80}")
    return found[0] if found else None


def _missing(name: str, field: str, header: Sequence[str]) -> InvalidInputError:
    advice = f"Name the {field}'s column {_HOW.format(field)}"
    if field in ("group", "rollout"):
        advice += f". If there is only one {field}, say so {_HOW_NOT.format(field)}"
    return InvalidInputError(f"there is no column {name!r:.80} among {header!r:.400}. {advice}")


def _listed(names: Names) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def _plain(name: str) -> str:
    return re.sub("[ -]", "_", name.strip().lower())
