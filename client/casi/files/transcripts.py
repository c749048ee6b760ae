"""Reads a log of an agent's transcripts, one rollout per line, as groups.

A transcript is cut into turns: what the policy wrote, and what it was then shown. From there on the
code is that of `Shaper.shape_tokens`, so a log gets the credit that it would get in training.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from casi import limits
from casi.answers import normalize
from casi.errors import InvalidInputError
from casi.files.columns import Columns
from casi.files.entry import Entry
from casi.groups import Group, Rollout
from casi.labels import HoldsAnswer, labelled
from casi.retrieval import well_formed
from casi.tokens.outputs import turn_actions

FIELDS = ("messages", "text", "question", "answers", "reward", "group")
HOW_TO_NAME = "For a log, name the transcript with --column messages=NAME or --column text=NAME"

# Search-R1 and its copies show this, with no tags, after a turn that they cannot parse.
_REBUKE = r"My previous action is invalid\..{0,400}?Let me try again\."
_CALL_THEN_OUTPUT = re.compile(
    r"</(?P<call>search|tool_call)>(?P<gap>(?:(?!</(?P=call)>).){0,100}?)"
    rf"<(?P<output>information|tool_response|observation|result)>|{_REBUKE}",
    re.DOTALL,
)
_POLICY_RESUMES = re.compile(rf"<(?:think|answer|search|tool_call)>|{_REBUKE}|\Z")
_PROSE = re.compile(r"\w \w")
_PLACEHOLDER_LENGTH = 50
# How an export prints Search-R1's answers: {'target': array(['Oslo'], dtype=object)}.
_PRINTED_TARGET = re.compile(r"\{.target.: ?(?:array\()?(.*?)(?:,\s+dtype=[^{}]*)?\}", re.DOTALL)

_Exchange = tuple[str, list[str]]
"""What the policy wrote, and each output that it was then shown."""


class _ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: Any = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None

    def text(self) -> str:
        calls = [call.get("function", call) for call in self.tool_calls or ()]
        return _text_of([self.content, *calls, self.function_call]).strip()


def starts_a_log(values: Iterable[Any], columns: Columns) -> bool:
    """Whether a transcript comes before any group. Bad lines may come first."""
    for value in itertools.islice(values, 100):
        if isinstance(value, Group) or (isinstance(value, dict) and "rollouts" in value):
            break
        fields = {*filter(columns.get, columns), *(value if isinstance(value, dict) else ())}
        if fields & {"messages", "text"}:
            return True
    return False


def transcript_entries(values: Iterable[tuple[str, Any]], columns: Columns) -> Iterator[Entry]:
    """The bad lines' errors, and then the groups, in the order of their first lines."""
    if unknown := columns.keys() - FIELDS:
        raise InvalidInputError(f"a log has no {min(unknown)}; its fields are {', '.join(FIELDS)}")
    if any(not isinstance(names, str) and len(names or ()) > 1 for names in columns.values()):
        raise InvalidInputError("each field of a log takes one name")
    groups = defaultdict(list)
    for place, value in values:
        try:
            line = _LogLine(value, columns)
            member = place, line.rollout(), line.is_judged
            groups[line.group, line.question].append(member)
        except InvalidInputError as error:
            yield Entry(error, "", place)
        except RecursionError:
            yield Entry(InvalidInputError("it is nested too deeply"), "", place)
    for (name, question), members in groups.items():
        id, (places, rollouts, judged) = name or question, zip(*members, strict=True)
        group = Group(standardised(rollouts), id=id, query=question)
        yield Entry(group, id, places[0], 0, places, is_transcript=True, is_judged=any(judged))


def standardised(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """With GRPO's advantages, from their rewards. A rollout with no reward gets 0."""
    rewards = np.array([each.reward for each in rollouts], float)
    known, advantages = np.isfinite(rewards), np.zeros(len(rewards))
    if rewards[known].any():
        scaled = rewards[known] / np.abs(rewards[known]).max()
        if np.ptp(scaled) > 1e-6:  # less is the rounding of a float32
            advantages[known] = (scaled - scaled.mean()) / scaled.std(ddof=1)
    pairs = zip(rollouts, advantages.tolist(), strict=True)
    return [dataclasses.replace(rollout, advantage=advantage) for rollout, advantage in pairs]


class _LogLine:
    def __init__(self, value: Any, columns: Columns) -> None:
        if isinstance(value, InvalidInputError):
            raise value
        if not isinstance(value, dict):
            raise InvalidInputError(f"expected a transcript as a JSON object, not {value!r:.80}")
        self._value, self._columns = value, columns
        self.group = _label(self._field("group"))
        question = self._field("question", required=not self.group)
        if isinstance(question, list):
            # The user's last message in a prompt, or the first in a whole transcript.
            users = [m for m in question if isinstance(m, dict) and m.get("role") == "user"]
            question = users[:1] if question is self._field("messages") else users[-1:] or question
        self.question = _label(question)
        self._labels = None  # an evaluator or a scorer can do without
        if columns.get("answers", True):
            answers = self._field("answers", required=True)
            printed = isinstance(answers, str) and _PRINTED_TARGET.fullmatch(answers)
            self._labels = HoldsAnswer({"target": printed[1]} if printed else answers)
        self.is_judged = self._labels is None or bool(self._labels.answers)

    def rollout(self) -> Rollout:
        turns = self._turns()
        if len(turns) > limits.MAX_ACTIONS:
            raise InvalidInputError(f"{len(turns):,} turns are more than {limits.MAX_ACTIONS}")
        actions = turn_actions(turns)
        actions = labelled(actions, self._labels) if self._labels else actions
        return Rollout(actions, reward=self._reward())

    def _turns(self) -> list[_Exchange]:
        if not self._columns.get("text") and (messages := self._field("messages")) is not None:
            return _turns_in_messages(messages, self.question)
        if not isinstance(text := self._field("text", required=True), str):
            raise InvalidInputError(f"the text must be a string, not {text!r:.80}")
        return list(_turns_in_text(text))

    def _reward(self) -> float | None:
        if (reward := self._field("reward")) is None:
            return None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if abs(float(reward)) <= limits.MAX_MAGNITUDE:
                return float(reward)
        raise InvalidInputError(f"the reward must be a finite number, not {reward!r:.80}")

    def _field(self, field: str, required: bool = False) -> Any:
        """A name with dots, such as `reward_model.ground_truth`, reaches into objects."""
        names = self._columns.get(field, field)
        name = names if isinstance(names, str) else "".join(names or ())
        cell: Any = self._value
        for key in [name] if name in cell else name.split("."):
            cell = cell.get(key, ...) if isinstance(cell, dict) else ...
        if cell not in (None, ...):
            return cell
        if required or (cell is ... and self._columns.get(field)):
            wanted = "'messages' or 'text'" if name == "text" else repr(name or field)
            raise InvalidInputError(
                f"there is no value for {wanted} among the fields {list(self._value)!r:.200}. "
                f"If it has another name, give that with --column {field}=NAME"
            )
        return None


def _turns_in_messages(given: Any, question: str) -> list[_Exchange]:
    """Whatever follows the policy's messages is what it was shown, whichever role carries it."""
    try:
        messages = msgspec.convert(
            json.loads(given) if isinstance(given, str) else given, list[_ChatMessage]
        )
    except ValueError as error:
        raise InvalidInputError(f"the messages are not in OpenAI's form: {error}") from None
    said = [(message.role, message.text()) for message in messages]
    asked = next((i for i, (_, text) in enumerate(said) if question in text), 0)
    if asked and said[asked][0] == "user" and said[asked][1].endswith(question):
        earlier = (normalize(text) for role, text in said[:asked] if role == "user")
        if not any(normalize(question) in text for text in earlier):  # or this is a reminder
            del said[:asked]  # worked examples
    runs = [
        (is_policy, [text for _, text in run])
        for is_policy, run in itertools.groupby(said, lambda each: each[0] == "assistant")
    ]
    pairs = itertools.pairwise(runs)
    turns = [("\n".join(wrote), shown) for (is_policy, wrote), (_, shown) in pairs if is_policy]
    # Some loops keep a whole episode, with its tool output, in the policy's message.
    return turns or list(_turns_in_text("\n".join(t for role, t in said if role == "assistant")))


def _turns_in_text(text: str) -> Iterator[_Exchange]:
    """Output counts only just after a call. Elsewhere the policy made it up, or spoke of it."""
    start = 0
    while found := _CALL_THEN_OUTPUT.search(text, start):
        if not found["output"]:
            yield text[start : found.start()], [found[0]]
            start = found.end()
            continue
        end = _end_of_output(text, found["output"], found.end())
        # A prompt explains the tags: "</search> and it returns results between <information>".
        if end - found.end() > _PLACEHOLDER_LENGTH or not _PROSE.search(found["gap"]):
            calls = _last_calls(text[start : found.start("gap")], found["call"])
            yield calls, [text[found.end("gap") : end]]
        start = end


def _last_calls(text: str, tag: str) -> str:
    """Those that end the text. Before them are the prompt, and reasoning with its drafts."""
    parts = text.split(f"<{tag}>")
    first = len(parts) - 1
    while first > 1 and parts[first - 1].rstrip().endswith(f"</{tag}>"):
        first -= 1
    return "".join(f"<{tag}>{part}" for part in parts[first:])


def _end_of_output(text: str, tag: str, start: int) -> int:
    """Parallel calls' outputs follow one another. A loop that cuts an output loses its last tag."""
    marks = re.compile(rf"<{tag}>|(?P<closing></{tag}>)(?P<more>\s*<{tag}>)?")
    while (mark := marks.search(text, start)) and mark["closing"]:
        if not mark["more"]:
            return mark.end()
        start = mark.end()
    return next(_POLICY_RESUMES.finditer(text, start)).start()


def _text_of(content: Any) -> str:
    """Content is a string, or parts that hold text. Other JSON reads as it would be printed."""
    match content:
        case None | {"type": "image" | "image_url" | "thinking"}:
            return ""
        case str():
            return content
        case list():
            return "\n".join(map(_text_of, content))
        case {"type": _, "text": inner} | {"type": "tool_result", "content": inner}:
            return _text_of(inner)
        case {"role": _, "content": inner}:
            return _text_of(inner)
        case {"type": "tool_use", "name": name, "input": arguments}:
            return _text_of({"name": name, "arguments": arguments})
    return json.dumps(content, ensure_ascii=False)


def _label(content: Any) -> str:
    is_whole = isinstance(content, float) and content.is_integer()  # a table's 7.0 for 7
    return well_formed(_text_of(int(content) if is_whole else content)).strip()
