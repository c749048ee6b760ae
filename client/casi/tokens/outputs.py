"""Reads what a turn searched for and what it found from text alone, as any transcript has it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.limits import MAX_TURN_ACTIONS
from casi.retrieval import COLUMNS, frozen, well_formed
from casi.tokens.reasoning import without_reasoning
from casi.tools import as_written

Splitter = Callable[[str], Action]
"""From one tool's output to its passages."""

# What chat templates and agent loops put around a message, with the role that it names.
_MARKUP = re.compile(
    r"""<(?:
        \|(?:im_start|start_header_id)\|>\w* | (?:\|turn|start_of_turn)>\w* | \|channel>\w*
      | \|(?:start|channel|message_tool)\|>[^<]{0,100} | \|tool_response>[^<]{0,100}
      | \|"\|>\}?(?=<) | [|\uff5c][^<>]{1,40}> | \w{1,40}\|> | tool_output\ [^<>]{0,100}>
      | /?(?:tool_(?:response|result|output)|information|observation|result|think)>
      | /?(?:assistant|user|system|s)> | (?:pad|bos|eos|end_of_turn)>
    )""",
    re.VERBOSE,
)
_MISTRAL_MARKUP = re.compile(r"\[/?TOOL_RESULTS\]")
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-f]{2}|\\[nrt"'/\\]""")
_OBJECT = re.compile(r'\{\s*"')
_TAGGED_VALUE = re.compile(r'<(?!/|arg_key)[^<>]+>([^<>]+)(?=</|<\|"\|>|\Z)')
_JSON = json.JSONDecoder(strict=False)


def turn_actions(
    turns: Iterable[tuple[str, str | Sequence[str]]], split: Splitter | None = None
) -> list[Action]:
    """An action for each turn, from what the policy wrote and what it was then shown.

    That is one text, or one for each tool that answered. The candidates have no values yet.
    """
    return [
        found_in(
            [output for text in _several(shown) for output in outputs_in(text)],
            split,
            key=call_in(written),
            turn=turn,
        )
        for turn, (written, shown) in enumerate(turns)
    ]


def outputs_in(shown: str) -> list[str]:
    """Each tool's output in the text that follows a turn, without the markup around it."""
    if "[TOOL_RESULTS]" in shown:
        shown = _MISTRAL_MARKUP.sub("<result>", shown)
    return [_unquoted(output) for output in map(str.strip, _MARKUP.split(shown)) if output]


def found_in(
    outputs: Sequence[str], split: Splitter | None, key: str = "", turn: int | None = None
) -> Action:
    """The outputs' passages. An output that is not split is one, named by its digest."""
    if split is None or not outputs:
        texts = [well_formed(unescaped(output)) for output in outputs]
        keys = [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]
        return Action(key, keys, texts=texts, turn=turn)
    found = list(map(split, outputs))
    try:
        first, *others = map(frozen, found)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"split must return a casi.Action: {error}") from None
    parts = [each for each in (first, *others) if len(each.keys)]
    columns = {name: _joined([getattr(each, name) for each in parts]) for name in COLUMNS if parts}
    return dataclasses.replace(first, key=key, turn=turn, **columns)


def call_in(written: str) -> str:
    """What a turn asked of its tools: its calls in JSON, its values in tags, or its last line."""
    text = without_reasoning(written)
    text = text if text == written or outputs_in(text) else written  # it searched while reasoning
    asked = list(_json_calls(text)) or list(
        filter(None, map(str.strip, _TAGGED_VALUE.findall(text)))
    )
    return well_formed("\n".join(asked or _MARKUP.sub("\n", text).strip().splitlines()[-1:]))


def unescaped(text: str) -> str:
    """As it reads, if it is JSON or Python's way to print a list or a dict."""
    return _ESCAPE.sub(_character, text) if "\\" in text else text


def _character(escape: re.Match[str]) -> str:
    as_json = escape[0].replace(r"\x", r"\u00").replace(r"\'", "'")
    return str(json.loads(f'"{as_json}"'))


def _unquoted(output: str) -> str:
    """Some templates write a tool's text as a JSON string."""
    if output[0] == output[-1] == '"':
        with contextlib.suppress(ValueError):
            return str(json.loads(output)).strip()
    return output


def _json_calls(text: str) -> Iterator[str]:
    end = 0
    for _ in range(MAX_TURN_ACTIONS):
        if not (opening := _OBJECT.search(text, end)):
            return
        end = opening.end()
        try:
            call, end = _JSON.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        arguments = call.get("arguments", call.get("parameters", call.get("args", call)))
        yield str(as_written("" if arguments is call else call.get("name", ""), arguments, 0))


def _several(shown: str | Sequence[str]) -> Sequence[str]:
    return [shown] if isinstance(shown, str) else shown


def _joined(columns: list[Any]) -> Any:
    if any(column is None for column in columns):
        return None
    return columns[0] if len(columns) == 1 else list(itertools.chain.from_iterable(columns))
