"""Watches TRL's tool loop, which keeps only the text of what a tool returned."""

from __future__ import annotations

import functools
import inspect
import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from casi.errors import InvalidInputError
from casi.groups import Action
from casi.tokens import Finder, find_actions
from casi.tokens.turns import runs_in
from casi.tools import ToolCall, ToolCalls, as_written, search_tool

Tool = Callable[..., Any]


def watched(tool: Tool, calls: ToolCalls, completions: Sequence[list[int]], row: int) -> Tool:
    """One rollout's copy of a tool. The loop replaces `completions[row]` as the rollout grows."""

    def plain(**arguments: Any) -> Any:
        with calls.after(completions[row]):
            return tool(**arguments)

    async def awaited(**arguments: Any) -> Any:
        with calls.after(completions[row]):
            return await tool(**arguments)

    return awaited if inspect.iscoroutinefunction(tool) else plain


def as_search(tool: Tool) -> Tool:
    """For a job with a retriever, which needs to know only that a call ran."""

    def plain(**arguments: Any) -> Any:
        return tool(**arguments), Action()

    async def awaited(**arguments: Any) -> Any:
        return await tool(**arguments), Action()

    return search_tool(
        functools.wraps(tool)(awaited if inspect.iscoroutinefunction(tool) else plain)
    )


def stands_in_for_a_tool(tools: Sequence[Tool], find: Finder) -> bool:
    """Whether the finder reads tool calls, rather than rewrites that the policy writes beside them.

    A retriever is given one text, so it can stand in only for one tool of one argument.
    """
    searches, found = {}, []
    for tool in tools:
        arguments = dict.fromkeys(inspect.signature(tool).parameters, "sample")
        as_json = json.dumps({"name": tool.__name__, "arguments": arguments})
        inside = "".join(f"<parameter={name}>sample</parameter>" for name in arguments)
        as_xml = f"<function={tool.__name__}>{inside}</function>"
        calls = (f"<tool_call>{call}</tool_call>" for call in (as_json, as_xml))
        found += (texts := find_actions("".join(calls), find))
        if "sample" in texts:
            searches[tool.__name__] = len(arguments)
    if sum(searches.values()) > 1:
        raise InvalidInputError(
            f"the finder matches calls of {' and '.join(searches)}, but a retriever is told "
            "neither the tool nor its other arguments; mark the search with @casi.search_tool, and "
            "leave out the finder and retriever"
        )
    return bool(found)


def in_written_order(
    searches: ToolCalls, messages: Sequence[Mapping[str, Any]], tool_mask: list[int]
) -> ToolCalls:
    """All the calls that TRL parsed, with what the searches among them found.

    The others are kept so that a search is not looked for in their text.
    """
    # A turn's calls of one tool begin in the order written, even if they are async.
    begun: dict[tuple[int, str], deque[ToolCall]] = defaultdict(deque)
    for search in searches:
        begun[search.position, search.name].append(search)
    turns = runs_in(np.array(tool_mask, bool))
    written = (message for message in messages if message["role"] == "assistant")
    calls = []
    for (_, end), message in zip(turns, written, strict=False):
        for parsed in message.get("tool_calls") or ():
            function = parsed.get("function", parsed)
            name, arguments = function["name"], function["arguments"]
            # TRL cannot call a tool with anything but a mapping.
            same = begun[end, str(name)] if isinstance(arguments, Mapping) else None
            calls.append(as_written(name, arguments, end, same.popleft() if same else None))
    return ToolCalls(calls)
