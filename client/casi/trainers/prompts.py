"""A group's query and context, from a row of a trainer's dataset."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

from casi.errors import InvalidInputError

Row = Mapping[str, Any]


def query_of(row: Row, prompt: Any) -> str:
    """The `query` column, or else the prompt's text."""
    query = row.get("query")
    return query if isinstance(query, str) else last_message(prompt)


def last_message(prompt: Any) -> str:
    """The text of a prompt, which in a chat is that of its last message."""
    content = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def as_strings(context: Mapping[str, Any]) -> dict[str, str]:
    """A dataset gives a year or a count as a number, and a missing cell as None."""
    for name, value in context.items():
        if not isinstance(value, str | bytes | Real | None):
            raise InvalidInputError(
                f"the context's {name!r} is {value!r:.80}; give one string, such as its JSON"
            )
    return {
        name: value.decode() if isinstance(value, bytes) else str(value)
        for name, value in context.items()
        if value is not None
    }
