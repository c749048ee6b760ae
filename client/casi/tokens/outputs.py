"""Reads what a turn searched for and what it found from text alone, as any transcript has it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.labels import TurnAction
from casi.limits import MAX_TURN_ACTIONS
from casi.retrieval import COLUMNS, frozen, well_formed
from casi.tokens.reasoning import without_reasoning
from casi.tools import ToolCall, as_written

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
_OUTPUT_TAG = re.compile(r"<(?:tool_(?:response|result|output)|information|observation|result)>")
_USER = re.compile(
    r"""<\|(?:im_start|start_header_id|start)\|>user(?:<\|(?:end_header_id|message)\|>)?
      | <(?:\|turn|start_of_turn)>user | <[|\uff5c]?(?i:(?:message_)?user)(?:_TOKEN)?[|\uff5c]?>
      | \[INST\]""",
    re.VERBOSE,
)
_MESSAGE_END = re.compile(
    r"(?<=\S)\s*(?:<[|\uff5c][^<>]{1,40}>|<(?:turn\||end_of_turn|/s|/user)>|\[/INST\])"
)
_JSON_START = re.compile(r'\s*[\[{"]')
_FENCED = re.compile(r"```[^\n`]*\n([^`]+)```")
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-f]{2}|\\[nrt"'/\\]""")
_OBJECT = re.compile(r'\{\s*"')
_TAGGED_VALUE = re.compile(r'<(?!/|arg_key)[^<>]+>([^<]+)(?=</|<\|"\|>|\Z)')
_JSON = json.JSONDecoder(strict=False)


def turn_actions(turns: Iterable[tuple[str, Sequence[str]]]) -> list[Action]:
    """An action for each turn of a log, from what the policy wrote and each reply that it got."""
    return [
        turn_action(written, [output for text in shown for output in outputs_in(text)], None, turn)
        for turn, (written, shown) in enumerate(turns)
    ]


def turn_action(
    written: str, outputs: Sequence[str], split: Splitter | None, turn: int | None = None
) -> Action:
    """Its key is what the turn asked. An output that is not split is one passage."""
    text = without_reasoning(written)
    text = text if text == written or outputs_in(text) else written  # it searched while reasoning
    if split is None or not outputs:
        texts = list(map(well_formed, map(unescaped, outputs)))
        keys = list(map(_digest, texts))
        return TurnAction(_call_in(text), keys, texts=texts, turn=turn, written=text)
    found = [_passages(output, split) for output in outputs]
    parts = [each for each in found if len(each.keys)] or found[:1]
    columns = {name: _joined([getattr(each, name) for each in parts]) for name in COLUMNS}
    return TurnAction(_call_in(text), **columns, turn=turn, written=text)


def outputs_in(shown: str) -> list[str]:
    """Each tool's output in the text that follows a turn, without the markup around it."""
    if "[TOOL_RESULTS]" in shown:
        shown = shown.replace("[TOOL_RESULTS]", "<result>").replace("[/TOOL_RESULTS]", "</result>")
    if shown.startswith("response:"):  # Gemma's policy writes the mark that this follows
        shown = "<|tool_response>" + shown
    outputs = list(filter(None, map(str.strip, _MARKUP.split(shown))))
    if len(outputs) > 1:
        outputs = list(filter(None, map(str.strip, _whole_outputs(shown))))
    return list(map(_unquoted, outputs))


def question_in(prompt: str) -> str:
    """The last message of the user's that is no tool's output, or else the text without markup."""
    for message in reversed(_USER.split(prompt)[1:]):
        text = _MESSAGE_END.split(message, maxsplit=1)[0]
        text = (text.partition(">")[2] if text.startswith("<|") else text).strip()  # its type
        if not text.startswith("<tool_response>"):
            return text
    return _MARKUP.sub("", prompt).strip()


def unescaped(text: str) -> str:
    """As it reads, if it is JSON or Python's way to print a list or a dict."""
    return _ESCAPE.sub(_character, text) if "\\" in text else text


def _digest(text: str) -> str:
    """Two checksums, which cost less than one hash."""
    utf8 = text.encode()
    return f"{zlib.crc32(utf8) << 32 | zlib.adler32(utf8):016x}"


def _character(escape: re.Match[str]) -> str:
    as_json = escape[0].replace(r"\x", r"\u00").replace(r"\'", "'")
    return str(json.loads(f'"{as_json}"'))


def _unquoted(output: str) -> str:
    """Some templates write a tool's text as a JSON string."""
    if output[0] == output[-1] == '"':
        with contextlib.suppress(ValueError):
            return str(json.loads(output)).strip()
    return output


def _whole_outputs(shown: str) -> Iterator[str]:
    """What looks like markup is text, if it is inside an output's own tags or inside its JSON."""
    start, closer = 0, ""
    last = functools.cache(shown.rfind)  # so that a tag which never closes is looked for once
    while True:
        end = start
        if opening := _JSON_START.match(shown, start):
            with contextlib.suppress(ValueError, RecursionError):
                end = _JSON.raw_decode(shown, opening.end() - 1)[1]
        if closer and last(closer) >= end:
            end = shown.find(closer, end)
        if not (mark := _MARKUP.search(shown, end)):
            yield shown[start:]
            return
        yield shown[start : mark.start()]
        start, closer = mark.end(), f"</{mark[0][1:]}" if _OUTPUT_TAG.match(mark[0]) else ""


def _passages(output: str, split: Splitter) -> Action:
    try:
        found = split(output)
    except Exception as error:
        message = f"split failed on {output!r:.80}: {error!r:.200}. It is also given error messages"
        raise InvalidInputError(message) from error
    try:
        return frozen(found)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"split must return a casi.Action: {error}") from None


def _call_in(text: str) -> str:
    """Its calls in JSON, its values in tags, its fenced code, or its last line with a value."""
    calls = list(_json_calls(text))
    asked = [str(call) for call in calls if call.name]
    asked = asked or list(filter(None, map(str.strip, _TAGGED_VALUE.findall(text))))
    asked = asked or list(map(str, calls)) or list(map(str.strip, _FENCED.findall(text)))
    if not asked:
        lines = list(filter(None, map(str.strip, _MARKUP.sub("\n", text).splitlines())))
        asked = ([line for line in lines if not line.endswith(":")] or lines)[-1:]
    return well_formed("\n".join(asked))


def _json_calls(text: str) -> Iterator[ToolCall]:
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
        yield as_written("" if arguments is call else call.get("name", ""), arguments, 0)


def _joined(columns: list[Any]) -> Any:
    if any(column is None for column in columns):
        return None
    return columns[0] if len(columns) == 1 else list(itertools.chain.from_iterable(columns))
