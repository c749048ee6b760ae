"""A group's query, from a row of a trainer's dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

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
