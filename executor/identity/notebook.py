"""Source that only a notebook's history holds: what a cell magic ran, and the statements of classes."""

import __future__

import ast
import contextlib
from collections.abc import Iterator
from types import CodeType
from typing import Any

from executor.identity import syntax


def function_source(code: CodeType, namespace: dict[str, Any]) -> ast.AST | None:
    """For a function that was defined under a magic such as `%%time`, which keeps no lines for it."""
    for tree in _history(namespace, mentioning=code.co_name.strip("<>")):
        node = syntax.find_function(tree, code)
        if node and code in _compiled(tree, like=code):
            return node
    return None


def class_source(kind: type, namespace: dict[str, Any]) -> ast.ClassDef | None:
    """The latest statement that defined a class of this name. Python does not record which made `kind`."""
    for tree in _history(namespace, mentioning=kind.__name__):
        for node in (node for statement in tree.body[::-1] for node in syntax.at_import_time(statement)):
            if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
                return node
    return None


def _history(namespace: dict[str, Any], mentioning: str) -> Iterator[ast.Module]:
    """The cells that IPython has run, newest first. One with a cell magic stands for the magic's body."""
    for text in reversed(namespace.get("_ih", ())):
        if mentioning in text:
            with contextlib.suppress(SyntaxError):
                match (tree := ast.parse(text)).body:
                    case [
                        ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [_, _, ast.Constant(body)]))
                    ]:
                        tree = ast.parse(namespace["get_ipython"]().transform_cell(body))
                yield tree


def _compiled(tree: ast.Module, like: CodeType) -> Iterator[CodeType]:
    flags = like.co_flags & __future__.annotations.compiler_flag  # Any earlier cell may have asked for it.
    with contextlib.suppress(SyntaxError):
        yield from syntax.nested_code(compile(tree, "<cell>", "exec", flags, dont_inherit=True))
