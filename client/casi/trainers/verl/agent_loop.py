"""verl's tool agent loop, keeping what each search found."""

from __future__ import annotations

from typing import Any

from verl.experimental.agent_loop import tool_agent_loop
from verl.experimental.agent_loop.agent_loop import register

from casi.errors import InvalidInputError
from casi.tools import ToolCall, ToolCalls, as_written, is_search_tool
from casi.trainers.verl.rows import CALLS


@register("tool_agent")
class ToolAgentLoop(tool_agent_loop.ToolAgentLoop):  # type: ignore[misc]
    """Takes the place of verl's own. An instance serves one rollout."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        self._calls: list[ToolCall] = []
        self._marked = {
            name for name, tool in self.tools.items() if is_search_tool(_function(tool))
        }
        output = await super().run(sampling_params, **row)
        if self._marked:
            output.extra_fields[CALLS] = ToolCalls(self._calls)
        return output

    async def _handle_processing_tools_state(self, agent_data: Any) -> Any:
        position = len(agent_data.response_mask)
        self._searches: dict[int, ToolCall] = {}
        state = await super()._handle_processing_tools_state(agent_data)
        # Calls past `max_parallel_calls` do not run. They are kept so as to tell their text apart.
        for parsed in agent_data.tool_calls:
            ran = self._searches.get(id(parsed))
            self._calls.append(as_written(parsed.name, parsed.arguments, position, ran))
        return state

    async def _call_tool(self, tool_call: Any, tools_kwargs: Any, agent_data: Any) -> Any:
        if tool_call.name not in self._marked:
            return await super()._call_tool(tool_call, tools_kwargs, agent_data)
        searches = ToolCalls()
        with searches.after(agent_data.response_mask):
            result = await super()._call_tool(tool_call, tools_kwargs, agent_data)
        for search in searches:
            if search.fault:
                raise InvalidInputError(search.fault)
            self._searches[id(tool_call)] = search
        return result


def _function(tool: Any) -> Any:
    return getattr(tool, "fn", None) or tool.execute
