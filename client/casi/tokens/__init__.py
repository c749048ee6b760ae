"""From completions to token advantages, for any trainer. See docs/tokens.md."""

from casi.tokens.advantages import SHARED, batch_advantages, token_advantages
from casi.tokens.completions import Completion, CompletionReader
from casi.tokens.finders import Finder, Span, json_field, json_list, numbered_lines, tagged

__all__ = [
    "SHARED",
    "Completion",
    "CompletionReader",
    "Finder",
    "Span",
    "batch_advantages",
    "json_field",
    "json_list",
    "numbered_lines",
    "tagged",
    "token_advantages",
]
