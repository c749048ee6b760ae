"""Keeps what an agent's search tool found, so that credit goes to the calls that really ran."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.retrieval import frozen, texts_of, well_formed

_logger = logging.getLogger(__name__)

_MARK = "__casi_search_tool__"


@dataclass(slots=True)
class ToolCall:
    """A tool call that the policy wrote."""

    name: str
    arguments: Mapping[str, Any]
    position: int
    """How many tokens the completion had when the call was made."""
    found: Sequence[Action] = ()
    """A search's action, or one for each of its queries. Any other call has none."""
    failed: bool = False
    truncated: bool = False
    """The policy was shown only part of the output, and `found` has only that part."""
    wording: Sequence[str] = ()
    """The texts of the output, if the tool worded it itself."""
    fault: str = ""
    """What is wrong with the tool itself. Trainers would show it to the policy and carry on."""
    strays: Sequence[ToolCall] = ()
    """Searches that ran meanwhile outside any `after` block, as on the threads of a pool."""

    def __str__(self) -> str:
        arguments = ", ".join([f"{name}={value!r}" for name, value in self.arguments.items()])
        return f"{self.name}({arguments})"


class ToolCalls:
    """One rollout's tool calls, in the order written. A generation loop of your own fills it."""

    def __init__(self, calls: Iterable[ToolCall] = ()) -> None:
        self._calls = list(calls)

    def after(self, completion_ids: Sized) -> contextlib.AbstractContextManager[None]:
        """Keeps the searches made in this block, as written at the end of the completion so far."""
        return _Block(self._calls, len(completion_ids))

    def __iter__(self) -> Iterator[ToolCall]:
        return iter(self._calls)

    def __repr__(self) -> str:
        """Trainers log rows, and passages must stay out of logs."""
        return f"<{len(self._calls)} tool calls>"


class _Block:
    """Where the searches of the current thread or task are kept."""

    def __init__(self, calls: list[ToolCall], position: int) -> None:
        self.calls, self.position = calls, position
        self.strays: list[ToolCall] = []

    def __enter__(self) -> None:
        self._token = _BLOCK.set(self)
        _OPEN_BLOCKS.add(self)

    def __exit__(self, *_: object) -> None:
        _OPEN_BLOCKS.remove(self)
        _BLOCK.reset(self._token)


_BLOCK = contextvars.ContextVar[_Block | None]("casi_tool_calls", default=None)
_OPEN_BLOCKS: set[_Block] = set()


def search_tool(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a plain or async function, or a method, as a search whose calls get credit.

    The function returns a `casi.Action` of what it found, and the policy is shown a line for each
    candidate. To choose what is shown, return `output, action`. A call of several queries may give
    a list of actions instead, each with its query as its `key`.
    """
    parameters = list(inspect.signature(function).parameters)
    reported: set[type] = set()

    def named(args: tuple[Any, ...]) -> dict[str, Any]:
        positional = zip(parameters, args, strict=False)
        return {name: value for name, value in positional if name not in ("self", "cls")}

    def plain(*args: Any, **kwargs: Any) -> Any:
        with _Running(tool.__name__, named(args) | kwargs, reported) as call:
            return _finish(call, function(*args, **kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with _Running(tool.__name__, named(args) | kwargs, reported) as call:
            return _finish(call, await function(*args, **kwargs))

    tool = functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else plain)
    if "return" in tool.__annotations__:  # it reaches the prompt, in the tool's schema
        tool.__annotations__ = {**tool.__annotations__, "return": str}
    setattr(tool, _MARK, tool)
    return tool


def is_search_tool(tool: Callable[..., Any]) -> bool:
    """Refuses a decorator outside the mark: a cache, retry or thread would hide or repeat calls."""
    function = getattr(tool, "__func__", tool)
    if getattr(function, _MARK, function) is not function:  # `functools.wraps` copied the mark
        raise InvalidInputError(
            f"put @casi.search_tool above the other decorators of {tool.__name__}, so that it sees "
            "each call once, as the policy made it"
        )
    return hasattr(function, _MARK)


def as_written(name: str, arguments: Any, position: int, ran: ToolCall | None = None) -> ToolCall:
    """A call as the trainer parsed it, with what it found if it `ran` a search."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    arguments = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
    if ran is None:
        return ToolCall(name, arguments, position)
    return dataclasses.replace(ran, name=name, arguments=arguments, position=position)


class _Running:
    """Records a search, as failed until it returns. A search that it makes is part of it."""

    def __init__(self, name: str, arguments: Mapping[str, Any], reported: set[type]) -> None:
        self._call, self._reported = ToolCall(name, arguments, 0, [Action()], True), reported

    def __enter__(self) -> ToolCall:
        call = self._call
        if block := _BLOCK.get():
            call.position, call.strays = block.position, block.strays
            block.calls.append(call)
        else:
            for block in list(_OPEN_BLOCKS):
                block.strays.append(call)
        self._token = _BLOCK.set(_Block([], 0))
        return call

    def __exit__(self, kind: Any, error: BaseException | None, _: object) -> None:
        _BLOCK.reset(self._token)
        if isinstance(error, Exception) and self._call.position and kind not in self._reported:
            self._reported.add(kind)  # trainers show it only to the policy
            message = "%.200s raised %.200r, and found nothing; casi/failed_calls counts others"
            _logger.warning(message, self._call, error)


def _finish(call: ToolCall, result: Any) -> Any:
    """Keeps what the function found, and returns what the policy is to be shown."""
    has_output = isinstance(result, tuple) and len(result) == 2
    found = result[1] if has_output else result
    try:
        actions = found if isinstance(found, list) else [found]
        call.found = list(map(frozen, actions)) or [Action()]
    except (TypeError, ValueError) as error:
        call.fault = (
            f"the search tool {call.name} must return a casi.Action, or its output and a "
            f"casi.Action: {error}. A tool that returns only text needs no mark"
        )
        raise InvalidInputError(call.fault) from None
    call.failed = False
    if not has_output:
        return "\n\n".join(map(_shown, call.found))
    call.wording = list(_wording(result[0]))
    return well_formed(result[0]) if isinstance(result[0], str) else result[0]


def _wording(output: Any) -> Iterator[str]:
    """Trainers also take JSON, blocks of content, and in verl a response with a reward after it."""
    if isinstance(output, str):
        yield well_formed(output)
    elif isinstance(output, Mapping):
        yield from _wording([value for name, value in output.items() if name != "type"])
    elif isinstance(output, list | tuple):
        for part in output if isinstance(output, list) else output[:1]:
            yield from _wording(part)
    elif hasattr(output, "text"):
        yield from _wording(output.text)


def _shown(action: Action) -> str:
    candidates = zip(action.keys, texts_of(action), strict=True)
    lines = [f"[{key}] {text or ''}".rstrip() for key, text in candidates]
    return "\n".join(lines) or "No results."
