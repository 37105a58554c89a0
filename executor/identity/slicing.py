"""Program slicing: cuts a statement, and the functions that it calls, down to what changes the process.

What is left sets a library's state or an imported module's, or computes what such a statement needs. Prints,
writes and launches are gone. So a worker can repeat the slice, and a harmless edit does not change it.
"""

import ast
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from executor.identity import introspection, library_state, syntax
from executor.identity.library_state import Kind, LibraryChange
from executor.identity.resolver import Global, Resolver
from executor.identity.scopes import Scope, blocks_of, bound_by

_JUMPS = ast.Return | ast.Break | ast.Continue


@dataclass(eq=False)
class Slice:
    statement: ast.stmt
    library: set[LibraryChange] = field(default_factory=set)
    written: set[Global] = field(default_factory=set)  # In modules that a worker imports.
    functions: dict[Global, Any] = field(default_factory=dict)  # Those that it calls, sliced.
    values: dict[str, Any] = field(default_factory=dict)  # The locals that it reads.


class Slicer:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._functions: dict[Global, Slice | None] = {}

    def slice(self, statement: ast.stmt, scope: Scope, seeded: bool, fields: bool = False) -> Slice | None:
        """Slice a statement that has run. Once a generator is `seeded`, drawing from it is a change too."""
        found = Slice(statement)
        block = self._block([statement], scope, found, seeded)
        if not block:
            return None
        block = [scope.folded(each, fields) for each in copy.deepcopy(block)]
        while missing := [
            alias
            for name, alias in scope.aliases.items()
            if name in _read_in(block) and name not in _bound_in(block)
        ]:
            block = [*copy.deepcopy(missing[:1]), *block]
        whole = block[0] if len(block) == 1 else ast.If(ast.Constant(True), block, [])
        found.statement = ast.fix_missing_locations(ast.copy_location(whole, statement))
        free = sorted((_read_in(block) - _bound_in(block)) & scope.locals & scope.values.keys())
        found.values = {name: scope.values[name] for name in free}
        # A slice returns nothing, so a function whose result is needed must stay whole.
        called_for_results = _called_for_results([found.statement, *found.functions.values()])
        found.functions = {f: node for f, node in found.functions.items() if f.name not in called_for_results}
        return found

    def _block(self, block: Sequence[ast.stmt], scope: Scope, found: Slice, seeded: bool) -> list[ast.stmt]:
        simple = [each for statement in block for each in _simple_statements(statement)]
        effects = {each: part for each in simple if (part := self._effect(each, scope, found, seeded))}
        if not effects:
            return []
        last = max(each.lineno for each in effects)
        needed: set[str] = set()

        def keep(statement: ast.stmt) -> ast.stmt | None:
            if isinstance(statement, _JUMPS) and statement.lineno < last and statement not in effects:
                return ast.Return() if isinstance(statement, ast.Return) else statement
            if not any(blocks_of(statement)):
                is_late = statement.lineno > last
                is_needed = not is_late and not needed.isdisjoint(_defined_by(statement, scope))
                return statement if is_needed or isinstance(statement, ast.Global) else effects.get(statement)
            clone, is_empty = _clone(statement), True
            for node, name in list(blocks_of(clone)):
                kept = list(filter(None, map(keep, getattr(node, name))))
                setattr(node, name, kept or ([] if name == "orelse" else [ast.Pass()]))
                is_empty &= not kept
            return None if is_empty else clone

        while not (read := _read_in(kept := list(filter(None, map(keep, block))))) <= needed:
            needed |= read
        return kept

    def _effect(self, statement: ast.stmt, scope: Scope, found: Slice, seeded: bool) -> ast.stmt | None:
        """If a simple statement changes the process, note how, and return the part of it that does."""
        library = set(filter(None, _library_changes(statement, scope)))
        written = {each for each in _written(statement, scope) if each.module.importable}
        if seeded and not isinstance(statement, syntax.Definition):
            calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
            names = filter(library_state.is_draw, filter(None, map(scope.library_name, calls)))
            library |= {LibraryChange(name, Kind.DRAW) for name in names}
        call = getattr(statement, "value", None)
        callees = [call.func] if isinstance(call, ast.Call) else getattr(statement, "decorator_list", [])
        targets = (each for callee in callees for each in scope.resolve(syntax.callee(callee)))
        for function in (each for each in targets if isinstance(each, Global)):
            if inner := self._function(function):
                library, written = library | inner.library, written | inner.written
                if isinstance(call, ast.Call) and isinstance(inner.statement, syntax.Function):
                    found.functions |= inner.functions | {function: inner.statement}
        if not (library or written):
            return None
        found.library |= library
        found.written |= written
        assigns = any(isinstance(node, ast.Attribute | ast.Subscript) for node in _targets(statement))
        if isinstance(call, ast.Call) and not assigns and not _sets_a_global(statement, scope):
            return ast.copy_location(ast.Expr(call), statement)
        return statement

    def _function(self, function: Global) -> Slice | None:
        if function not in self._functions:
            self._functions[function] = None  # For recursive calls.
            match function.module.bindings[function.name]:
                case [ast.FunctionDef() as node] if not introspection.is_step(node):  # Its call runs nothing.
                    self._functions[function] = self._body(node, function)
                case [ast.ClassDef(body=members) as node]:  # Its constructor says whether it counts.
                    methods = (each for each in members if isinstance(each, ast.FunctionDef))
                    for each in (each for each in methods if each.name == "__init__"):
                        if found := self._body(each, function):
                            self._functions[function] = Slice(node, found.library, found.written)
        return self._functions[function]

    def _body(self, node: ast.FunctionDef, function: Global) -> Slice | None:
        scope, found = Scope(function.module, self._resolver, node), Slice(clone := copy.copy(node))
        clone.body = self._block(node.body, scope, found, seeded=False)
        if not clone.body:
            return None
        clone.body = [scope.folded(each, fields=False) for each in copy.deepcopy(clone.body)]
        ast.fix_missing_locations(clone)
        return found


def _library_changes(statement: ast.stmt, scope: Scope) -> Iterator[LibraryChange | None]:
    for target in _targets(statement):
        if isinstance(target, ast.Attribute | ast.Subscript) and (name := scope.library_name(target.value)):
            if isinstance(target, ast.Attribute):
                yield library_state.of_assignment(f"{name}.{target.attr}", "")
            else:
                yield library_state.of_assignment(name, _text(target.slice))
    for decorator in getattr(statement, "decorator_list", ()):
        name = scope.library_name(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if name and "register" in name:
            yield library_state.of_call(name, "", result_is_used=False)
    if isinstance(call := getattr(statement, "value", None), ast.Call):
        if syntax.callee(call) == ("setattr",) and call.args and (name := scope.library_name(call.args[0])):
            yield library_state.of_assignment(f"{name}.", "")
        elif name := scope.library_name(call.func):
            option = _text(call.args[0]) if call.args else ""
            yield library_state.of_call(name, option, result_is_used=not isinstance(statement, ast.Expr))


def _written(statement: ast.stmt, scope: Scope) -> Iterator[Global]:
    """The project's globals that a statement changes in place, other than by calling the project's code."""
    names = list(_mutated(statement))
    if isinstance(statement, syntax.Definition):
        names += [syntax.callee(each)[:-1] for each in statement.decorator_list]
        names += map(syntax.root, getattr(statement, "bases", ()))
    yield from (each for name in names for each in scope.resolve(name) if isinstance(each, Global))
    if _sets_a_global(statement, scope):
        yield from (Global(scope.module, name) for name in _bound_in([statement]) - scope.locals)


def _sets_a_global(statement: ast.stmt, scope: Scope) -> bool:
    return scope.function is not None and not _bound_in([statement]) <= scope.locals


def _mutated(statement: ast.stmt) -> Iterator[syntax.DottedName]:
    yield from (syntax.root(each) for each in _targets(statement) if not isinstance(each, ast.Name))
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        if isinstance(call.func, ast.Attribute) and not library_state.is_output(call.func.attr):
            yield syntax.root(call.func.value)
        if syntax.callee(call)[-1:] in (("shuffle",), ("setattr",)) and call.args:
            yield syntax.root(call.args[0])


def _defined_by(statement: ast.stmt, scope: Scope) -> set[str]:
    """The names that a simple statement binds, and the locals that it changes in place."""
    mutated = {name[0] for name in _mutated(statement) if name} - scope.aliases.keys()
    return _bound_in([statement]) | (mutated & scope.locals - scope.values.keys())


def _targets(statement: ast.stmt) -> list[ast.expr]:
    targets = [*getattr(statement, "targets", ()), *filter(None, [getattr(statement, "target", None)])]
    return [each for target in targets for each in getattr(target, "elts", [target])]


def _simple_statements(statement: ast.stmt) -> Iterator[ast.stmt]:
    blocks = [getattr(node, name) for node, name in blocks_of(statement)]
    yield from (each for block in blocks for inner in block for each in _simple_statements(inner))
    yield from () if blocks else [statement]


def _clone(statement: Any) -> ast.stmt:
    """Copy a compound statement, so that its blocks can be replaced."""
    clone = copy.copy(statement)
    for name in vars(clone).keys() & {"handlers", "cases"}:
        setattr(clone, name, list(map(copy.copy, getattr(clone, name))))
    return clone


def _read_in(block: Sequence[ast.AST]) -> set[str]:
    nodes = [node for statement in block for node in ast.walk(statement)]
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    names = (node for node in nodes if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Load) or node in updated}


def _bound_in(block: Sequence[ast.AST]) -> set[str]:
    return {
        name for statement in block for node in syntax.at_import_time(statement) for name in bound_by(node)
    }


def _called_for_results(block: Sequence[ast.AST]) -> set[str]:
    nodes = [node for statement in block for node in ast.walk(statement)]
    discarded = {node.value for node in nodes if isinstance(node, ast.Expr)}
    calls = (node for node in nodes if isinstance(node, ast.Call) and node not in discarded)
    return {name for call in calls for name in syntax.callee(call)[-1:]}


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
