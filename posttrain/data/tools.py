"""Parses tool definitions and tool calls into the form that transformers' chat templates take."""

import json
from contextlib import suppress
from typing import Any

from posttrain.data.rows import BadRow, with_numbers


def parse_tools(value: Any) -> list[dict]:
    """Parse OpenAI's `tools`, or the bare functions of ShareGPT. Anything else gives none."""
    tools = value if isinstance(value, list) else [value]
    tools = [_from_json(tool) for tool in tools]  # Tables often hold each as text.
    if not all(isinstance(tool, dict) for tool in tools):
        return []
    parsed = []
    for tool in map(with_numbers, tools):
        function = tool.get("function") or {key: item for key, item in tool.items() if key != "type"}
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow("malformed", "a tool has no name")
        if "parameters" in function:
            function = function | {"parameters": _from_json(function["parameters"])}
        parsed.append({"type": "function", "function": function})
    return parsed


def parse_calls(value: Any) -> list[dict]:
    """Parse one call or several, as objects or as JSON. Arguments that are not valid JSON stay text."""
    calls = _from_json(value)
    return [_call(_from_json(call)) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow("malformed", "a turn has a tool call with no name")
    arguments = with_numbers(_from_json(function.get("arguments") or function.get("parameters") or {}))
    parsed = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return parsed | ({"id": str(call["id"])} if call.get("id") else {})


def _from_json(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
