"""Syntax-tree helpers that ignore comments, docstrings, formatting and the Python version."""

import ast
import copy
import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

type DottedName = tuple[str, ...]  # A dotted name: `a.b.c` is ("a", "b", "c").

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
_IGNORED_FIELDS = {"ctx", "kind", "type_comment"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}


@dataclass(frozen=True)
class Import:
    """What an import statement binds a name to: a module, or an attribute of one."""

    module: str
    attribute: str | None = None


@functools.lru_cache(maxsize=4096)
def strip(node: ast.AST) -> ast.AST:
    """Copy `node` without the parts that cannot change a result, such as docstrings and annotations."""
    return ast.fix_missing_locations(_Stripper().visit(copy.deepcopy(node)))


class _Stripper(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        others = [decorator for decorator in node.decorator_list if callee(decorator)[-1:] != ("step",)]
        if len(others) < len(node.decorator_list):
            # A step's defaults and version are hashed as values.
            node.decorator_list = others
            node.args.defaults = []
            node.args.kw_defaults = [None] * len(node.args.kw_defaults)
        if not others:  # Only a decorator can make annotations matter.
            node.returns = None
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.Pass() if _is_unhashed_setting(node.value) else self.generic_visit(node)


def _is_unhashed_setting(value: ast.expr | None) -> bool:
    if not isinstance(value, ast.Call) or callee(value)[-1:] != ("setting",):
        return False
    given = {keyword.arg: _constant_or_dump(keyword.value) for keyword in value.keywords}
    default = _constant_or_dump(value.args[0]) if value.args else given.get("default")
    return given.get("identity") is False or given.get("omit_at", ...) == default


def _constant_or_dump(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) else [dump(node)]


def dump(node: Any) -> str:
    """Serialize a syntax tree. Empty fields are left out, since new versions of Python add some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return "f" + dump([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        fields = [(name, dump(value)) for name, value in ast.iter_fields(node) if value is not None]
        kept = [f"{name}={text}" for name, text in fields if text != "[]" and name not in _IGNORED_FIELDS]
        return f"{type(node).__name__}({','.join(kept)})"
    if isinstance(node, list):
        return f"[{','.join([dump(item) for item in node if not isinstance(item, ast.Pass)])}]"
    return f"<{node}>"


def dotted_name(node: ast.AST) -> DottedName:
    """The dotted name that `node` spells, or () if it is another kind of expression."""
    attributes: DottedName = ()
    while isinstance(node, ast.Attribute):
        attributes = (node.attr, *attributes)
        node = node.value
    return (node.id, *attributes) if isinstance(node, ast.Name) else ()


def callee(node: ast.AST) -> DottedName:
    return dotted_name(node.func if isinstance(node, ast.Call) else node)


def root(node: ast.AST) -> DottedName:
    """The dotted name that an expression such as `a.b[0].c()` starts with."""
    while not dotted_name(node) and isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return dotted_name(node)


def dotted_names(node: ast.AST) -> list[DottedName]:
    """Every dotted name in `node`, at its full length."""
    found, stack = set(), [node]
    while stack:
        current = stack.pop()
        if name := dotted_name(current):
            found.add(name)
        else:
            stack.extend(ast.iter_child_nodes(current))
    return sorted(found)


def at_import_time(node: ast.AST) -> Iterator[ast.AST]:
    """Walk `node` without entering the functions, classes and comprehensions that it defines."""
    stack = [node]
    while stack:
        current = stack.pop()
        yield current
        if not isinstance(current, Definition | ast.Lambda | ast.comprehension):
            stack.extend(ast.iter_child_nodes(current))


def imports(node: ast.AST, package: str) -> Iterator[tuple[str, Import]]:
    """The names that `node` binds if it is an import statement. A star import binds "*"."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield alias.asname or top, Import(alias.name if alias.asname else top)
    elif isinstance(node, ast.ImportFrom):
        parents = package.split(".")[: len(package.split(".")) - node.level + 1] if node.level else []
        module = ".".join(filter(None, [*parents, node.module]))
        for alias in node.names:
            yield alias.asname or alias.name, Import(module, alias.name)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    stack = [code]
    while stack:
        current = stack.pop()
        yield current
        stack.extend(constant for constant in current.co_consts if isinstance(constant, CodeType))


def global_names(code: CodeType) -> set[str]:
    """The globals that `code` reads, taken from bytecode, where the compiler has resolved the scopes."""
    return {
        instruction.argval
        for part in nested_code(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname in _GLOBAL_LOADS
    }


def compiled(statement: ast.stmt) -> CodeType:
    return compile(ast.Module([statement], []), "<statement>", "exec", dont_inherit=True, optimize=0)


def find_function(tree: ast.AST, code: CodeType) -> ast.AST | None:
    """The def or lambda in `tree` that `code` was compiled from."""
    if code.co_name != "<lambda>":
        for node in ast.walk(tree):
            if isinstance(node, Function) and node.name == code.co_name:
                first_line = min(part.lineno for part in [node, *node.decorator_list])
                if first_line == code.co_firstlineno:
                    return node
        return None
    # One line can hold several lambdas. Ours is the innermost whose body spans all of its instructions.
    spans = [(line, start, end_line, end) for line, end_line, start, end in code.co_positions() if end]
    found = None
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            body = node.body
            opens, closes = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            if all(opens <= span[:2] and span[2:] <= closes for span in spans):
                found = node
    return found
