"""From completions to token advantages, for any trainer. See docs/trainers.md."""

from casi.tokens.advantages import SHARED, batch_advantages, token_advantages
from casi.tokens.completions import Completion, CompletionReader, find_actions
from casi.tokens.finders import Finder, Span, tagged
from casi.tokens.lists import list_items, numbered_lines
from casi.tokens.literals import json_field, json_list

__all__ = [
    "SHARED",
    "Completion",
    "CompletionReader",
    "Finder",
    "Span",
    "batch_advantages",
    "find_actions",
    "json_field",
    "json_list",
    "list_items",
    "numbered_lines",
    "tagged",
    "token_advantages",
]
