"""What a model's chat template puts around a user's message, up to where the answer starts."""

from __future__ import annotations

import datetime
import re
from typing import TYPE_CHECKING

import jinja2

from casi.errors import InvalidInputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MESSAGE, _ANSWER = "\0message\0", "\0answer\0"
_OPENS_REASONING = re.compile(r"<([\w:]*(?:think|thought|reasoning)\w*)>")
# Some templates write today's date. A value must not depend on the day that its replica started.
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TODAY = datetime.datetime(2026, 1, 1)


def chat_frame(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """The text before the message, and the text between it and the answer."""
    if tokenizer.chat_template is None:
        return tokenizer.bos_token or "", "\nAnswer:\n"
    user = {"role": "user", "content": _MESSAGE}
    before, found, opening = _render(tokenizer, [user]).partition(_MESSAGE)
    if not found:
        raise InvalidInputError("the model's chat template leaves out the user's text")
    finished = _render(tokenizer, [user, {"role": "assistant", "content": _ANSWER}])
    lead_in, found, _ = finished.partition(_MESSAGE)[2].partition(_ANSWER)
    # What a finished turn has between the generation prompt and the answer.
    rest = lead_in.removeprefix(opening) if found and lead_in.startswith(opening) else ""
    return before, _past_reasoning(opening, rest)


def _past_reasoning(opening: str, rest: str) -> str:
    """Some templates end inside the reasoning, or before a channel is named, in any case."""
    tags = list(_OPENS_REASONING.finditer(opening))
    if tags and not opening[tags[-1].end() :].strip():
        closing = f"</{tags[-1][1]}>"
        return opening + rest if closing in rest else f"{opening.rstrip()}\n\n{closing}\n\n"
    names_a_channel = rest.strip() and not _OPENS_REASONING.search(rest)
    return opening + rest if names_a_channel else opening


def _render(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]]) -> str:
    template = _ASKS_THE_DATE.sub(
        lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template()
    )
    try:
        text = tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=messages[-1]["role"] == "user",
            tokenize=False,
            enable_thinking=False,
        )
    except jinja2.TemplateError as error:
        raise InvalidInputError(f"the model's chat template fails on plain text: {error}") from None
    return str(text)


def control_tokens(tokenizer: PreTrainedTokenizerBase, frame: str) -> re.Pattern[str]:
    """Finds the tokens that shape a chat. Some, like DeepSeek's roles, are not marked special."""
    control = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or (token.content.startswith(("<", "[")) and token.content in frame)
    ]
    return re.compile("|".join(map(re.escape, control)) or "(?!)")
