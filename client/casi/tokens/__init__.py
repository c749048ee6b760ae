"""From completions to token advantages, for any trainer. See docs/other-trainers.md."""

from casi.tokens.advantages import SHARED, batch_advantages, token_advantages
from casi.tokens.completions import Completion, CompletionReader, find_actions
from casi.tokens.finders import Finder, Span, json_field, json_list, numbered_lines, tagged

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
    "numbered_lines",
    "tagged",
    "token_advantages",
]
