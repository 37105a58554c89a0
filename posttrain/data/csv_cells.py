"""Parses CSV cells that hold lists of messages, written as JSON or as Python or NumPy prints them."""

import ast
import json
import re
from typing import Any

from executor import UsageError
from posttrain.data.messages import ROLES
from posttrain.data.rows import column_name

_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*["']""")
_MESSAGE_KEY = re.compile(r"""["'](role|from|type)["']\s*:""", re.IGNORECASE)
_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(["'](content|value)["']\s*:.*)?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE
)
# NumPy puts no comma between the items of the outermost list.
_STRING_OR_GAP = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=[})])\s+(?=\{|array\()"""
)


def cell_value(column: str, text: str, where: str) -> Any:
    """Return the messages that a cell holds, or else its text."""
    if column == "history":
        return text if (value := parse_literal(text)) is None else value
    if not (_OBJECTS.match(text) and _MESSAGE_KEY.search(text)):
        return text
    value = parse_literal(text)
    if value is None and _MESSAGES.match(text):
        raise UsageError(f"{where}: a cell begins as a list of messages but is invalid JSON. Is it cut off?")
    return value if _is_chat(value) else text


def _is_chat(value: Any) -> bool:
    if isinstance(value, dict) and "messages" not in value:
        # An answer may itself be a JSON object, so here the names of the keys are not enough.
        return _is_chat([value]) and str(value.get("role", value.get("from"))).lower() in ROLES
    items = value["messages"] if isinstance(value, dict) else value
    if not isinstance(items, list):
        return False
    if not all(isinstance(item, dict) and all(isinstance(key, str) for key in item) for item in items):
        return False
    return any(_is_message(item) or _is_content_part(item) for item in items)


def _is_message(item: dict) -> bool:
    keys = set(map(column_name, item))
    return any(each <= keys for each in ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}))


def _is_content_part(item: dict) -> bool:
    return item.get("type") in ("text", "input_text", "output_text") and bool({"text", "value"} & item.keys())


def parse_literal(text: str) -> Any:
    """Parse JSON, or what Python or NumPy prints. Returns None for any other text."""
    for parse in (json.loads, _parse_repr):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _parse_repr(text: str) -> Any:
    separated = _STRING_OR_GAP.sub(lambda found: found["string"] or ", ", text.strip())
    return ast.literal_eval(_ArraysAsLists().visit(ast.parse(separated, mode="eval")))


class _ArraysAsLists(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node
