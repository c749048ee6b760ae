"""The text that a generator is given, and that the probe scores an answer under."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from string import Template

from casi.errors import InvalidInputError

# The question comes last, where small models heed it best.
DEFAULT_TEMPLATE = """\
Read the passages, then answer the question in one short sentence.

${passages}Question: $question"""


@dataclass(frozen=True)
class PromptTemplate:
    """A user's message, from a template that holds `$passages` and `$question`."""

    template: str = DEFAULT_TEMPLATE

    def __post_init__(self) -> None:
        try:
            rendered = self.render("\0", {"\1": ""})
        except (KeyError, TypeError, ValueError):
            rendered = ""
        if "\0" not in rendered or "\1" not in rendered:
            raise InvalidInputError(
                "the prompt must hold $passages and $question, and write any other $ as $$"
            )

    def render(self, question: str, passages: Mapping[str, str]) -> str:
        """Lists the passages, which are texts by label, in order.

        A label is never a position, so leaving a passage out changes nothing about the others.
        """
        listing = "".join(f"[{label}] {text}\n\n" for label, text in passages.items())
        return Template(self.template).substitute(passages=listing, question=question).strip()
