"""Recovers source from IPython's cell history, for code that `inspect` cannot find."""

import __future__

import ast
import contextlib
from collections.abc import Iterator
from types import CodeType
from typing import Any

from executor.identity import syntax


def function_source(code: CodeType, namespace: dict[str, Any]) -> ast.AST | None:
    """Find the source of a function defined under a cell magic such as `%%time`."""
    for tree in _history(namespace, mentioning=code.co_name.strip("<>")):
        node = syntax.find_function(tree, code)
        if node and code in _compiled(tree, like=code):
            return node
    return None


def class_source(cls: type, namespace: dict[str, Any]) -> ast.ClassDef | None:
    """Find the latest definition of a class with this name. Python does not record which one made `cls`."""
    for tree in _history(namespace, mentioning=cls.__name__):
        for node in (node for statement in tree.body[::-1] for node in syntax.at_import_time(statement)):
            if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                return node
    return None


def _history(namespace: dict[str, Any], mentioning: str) -> Iterator[ast.Module]:
    """Parse the cells that IPython has run, newest first, unwrapping cell magics."""
    for text in reversed(namespace.get("_ih", ())):
        if mentioning in text:
            with contextlib.suppress(SyntaxError):
                match (tree := ast.parse(text)).body:
                    case [ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [_, _, ast.Constant(s)]))]:
                        tree = ast.parse(namespace["get_ipython"]().transform_cell(s))
                yield tree


def _compiled(tree: ast.Module, like: CodeType) -> Iterator[CodeType]:
    flags = like.co_flags & __future__.annotations.compiler_flag  # An earlier cell may have enabled it.
    with contextlib.suppress(SyntaxError):
        yield from syntax.nested_code(compile(tree, "<cell>", "exec", flags, dont_inherit=True))
