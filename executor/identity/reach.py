"""The code that a function reaches, as a digest for each definition.

Functions and classes are known by their source. Variables are known by their source and, where that does
not settle it (a computed or patched value), by their live value too. Each digest covers a definition's
syntax and the labels of what it refers to. Labels are bare names, so no module name enters a hash.
"""

import ast
import functools
import hashlib
import linecache
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from executor.digests import digest
from executor.errors import UsageError
from executor.identity import syntax
from executor.identity.modules import Module
from executor.identity.names import Global, Names, Target
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import Chain
from executor.identity.values import ConstantEncoder, Encoder, is_found_by_name, is_project_class

_LOOKS_UP_ANYTHING = {"globals", "eval", "exec"}
_IMPORTS_ANYTHING = {"import_module", "__import__"}
_NO_LITERAL = object()


class Code:
    """Answers, once for each function or class in a launch, what code it reaches."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.names = Names(snapshot)
        self.live_values: set[Global] = set()  # Hashed by value, so workers must see the same value.
        self.of = functools.cache(lambda code: _Walk(self).from_(_Walk.code, code))
        self.methods_of = functools.cache(lambda kind: _Walk(self).from_(_Walk.methods, kind))


class _Walk:
    """One breadth-first walk. `eager` is false beyond an import inside a function, where a module may or may
    not be loaded yet, and so live values must not count."""

    def __init__(self, project: Code) -> None:
        self._project, self._snapshot, self._names = project, project.snapshot, project.names
        self._labels: dict[Hashable, str] = {}
        self._uses: Counter[str] = Counter()
        self._pending: deque[tuple[str, Callable[[], Any]]] = deque()
        self._reached: set[Target] = set()
        self._modules: dict[Module, None] = {}

    def from_(self, start: Callable[["_Walk", Any], Any], value: Any) -> dict[str, str]:
        found = start(self, value)
        if not self._pending:
            return {"": digest(found)} if found else {}
        digests = {}
        while self._pending:
            label, describe = self._pending.popleft()
            digests[label] = digest(describe())
            if not self._pending:
                self._add_effects()
        return digests

    def code(self, value: Any) -> str:
        """The label of a live function, class or module."""
        if isinstance(value, types.ModuleType):
            return self._target(self._snapshot.module_of(vars(value)) or value.__name__, eager=True)
        is_function = isinstance(value, types.FunctionType)
        owner = sys.modules.get(getattr(value, "__module__", None) or type(value).__module__)
        name = getattr(value, "__qualname__", value.__name__)
        if is_found_by_name(value) and owner:
            module = self._snapshot.module_of(vars(owner))
            if module is None:
                return f"{owner.__name__}.{name}"
            if name.partition(".")[0] in module.bindings:
                return self._target(Global(module, name.partition(".")[0]), eager=True)
        if is_function:
            return self._function(value)
        if isinstance(value, type):
            if not is_project_class(value):
                return f"{value.__module__}.{name}"
            return self._label(value, value.__name__, lambda: self.methods(value, with_fields=True))
        return self.code(value.__wrapped__) if hasattr(value, "__wrapped__") else f"{value.__module__}.{name}"

    def methods(self, kind: type, with_fields: bool = False) -> str | None:
        """The label of a class's behaviour. An instance brings its fields, so their defaults are left out."""
        fields = {*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "__members__", ())}
        fields |= set(getattr(kind, "_fields", ()))
        members = [
            (name, part)
            for base in filter(is_project_class, kind.__mro__)
            for name, member in sorted(vars(base).items())
            if with_fields or name not in fields or _is_class_variable(kind, name)
            for part in _written_parts(name, member)
        ]
        if not members:
            return None

        def describe() -> Any:
            return [[name, self._member(part)] for name, part in members]

        return self._label((kind, with_fields), f"{kind.__name__}'s methods", describe)

    def _member(self, part: Any) -> Any:
        if isinstance(part, types.FunctionType):
            return [self._function(part), self._constants().captured(part, part.__name__)]
        return self._constants().encode(part, "a class attribute")

    def _label(self, key: Hashable, name: str, describe: Callable[[], Any]) -> str:
        if key not in self._labels:
            self._uses[name] += 1
            self._labels[key] = name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"
            self._pending.append((self._labels[key], describe))
        return self._labels[key]

    def _target(self, target: Target, eager: bool) -> str:
        if isinstance(target, str):
            self._reached.add(target.partition(".")[0])
            return target
        self._reached.add(target)
        if isinstance(target, Module):
            return self._label((target, eager), "whole module", lambda: self._whole(target, eager))
        statements = target.module.bindings[target.name]
        return self._label(
            (target, eager),
            target.name,
            lambda: [self._statement(target.module, s, eager) for s in statements],
        )

    def _whole(self, module: Module, eager: bool) -> Any:
        if module.path and not module.is_python:
            return hashlib.sha256(module.source).hexdigest()
        self._modules[module] = None
        inner = self._snapshot.under(module.folders, f"{module.name}.")
        stars = [star.module for star in module.imports.get("*", ())]
        names = sorted({*module.bindings, *module.imports} - {"*"} - _bound_only_by_the_script(module))
        return [
            [self._reference(module, (name,), eager) for name in names],
            [self._target(self._snapshot.find(star) or star, eager) for star in stars],
            [self._target(submodule, eager=False) for submodule in inner],
        ]

    def _function(self, function: types.FunctionType) -> str:
        """A function that no global names: a lambda, a closure, a method, or one from a notebook."""
        code = function.__code__
        module = self._snapshot.module_of(function.__globals__)
        if module is None:
            return f"{function.__globals__.get('__name__')}.{code.co_qualname}"
        if module.importable and _is_sole_definition(module.bindings.get(code.co_qualname, [])):
            return self._target(Global(module, code.co_qualname), eager=True)

        def describe() -> Any:
            node = syntax.essence(_source_of(code, module))
            return self._syntax(module, node, syntax.global_names(code), eager=True, copied=True)

        return self._label((code, module), code.co_name, describe)

    def _statement(self, module: Module, statement: ast.stmt, eager: bool) -> Any:
        node: Any = syntax.essence(statement)
        return self._syntax(
            module, node, syntax.global_names(syntax.compiled(node)), eager, not module.importable
        )

    def _syntax(
        self, module: Module, node: ast.AST, global_names: set[str], eager: bool, copied: bool
    ) -> Any:
        self._modules[module] = None
        parts = list(ast.walk(node))
        own_imports = [pair for part in parts for pair in syntax.imports(part, module.package)]
        references: list[Any] = []
        for chain in syntax.chains(node):
            for target in (
                t for name, at in own_imports if name == chain[0] for t in self._names.follow(at, chain[1:])
            ):
                references.append([self._target(target, eager=False), self._patched(target)])
            if chain[0] in global_names:
                references.append(self._reference(module, chain, eager, copied))
                if chain[0] in _LOOKS_UP_ANYTHING or chain == ("sys", "modules"):
                    references.append(self._target(module, eager))
        for call in (part for part in parts if isinstance(part, ast.Call)):
            if _IMPORTS_ANYTHING.intersection(syntax.callee(call)[-1:]):
                references += [self._target(other, False) for other in self._names.imported_by(call, module)]
        return [syntax.shape(node), references]

    def _reference(self, module: Module, chain: Chain, eager: bool, copied: bool = False) -> Any:
        """`copied` says that the referring code reaches workers with a copy of the globals that it uses."""
        targets = self._names.resolve(module, chain)
        labels = [self._target(target, eager) for target in targets]
        if not eager:
            return [labels, [self._patched(target) for target in targets]]
        holder = self._holder(module, chain)
        if holder is None or (targets and not any(_is_unsettled(target, holder) for target in targets)):
            return [labels, [None] * len(targets)]
        outdated = any(isinstance(target, Global) and target.module.stale_bytecode for target in targets)
        if outdated and not (copied and holder.module is module):
            return [
                labels,
                [None] * len(targets),
            ]  # Workers import the newer source, and that is what counts.
        return [labels, self._live_value(holder, strict=not targets)]

    def _holder(self, module: Module, chain: Chain) -> Global | None:
        """The live global that `chain` reads, if any."""
        for name, following in zip(chain, (*chain[1:], None), strict=True):
            if module.namespace is None or name not in module.namespace or name.startswith("__"):
                return None
            value = module.namespace[name]
            inner = self._snapshot.module_of(vars(value)) if isinstance(value, types.ModuleType) else None
            if not (inner and following):
                break
            module = inner
        return Global(module, name)

    def _patched(self, target: Target) -> str | None:
        """Beyond a late import, only a simple constant can be told to have been replaced."""
        if not isinstance(target, Global) or target.name not in (target.module.namespace or ()):
            return None
        simple = isinstance(_literal(target), int | float | str | None)
        replaced = simple and _is_unsettled(target, target) and not target.module.stale_bytecode
        return self._live_value(target, strict=False) if replaced else None

    def _live_value(self, holder: Global, strict: bool) -> str:
        def describe() -> Any:
            self._project.live_values.add(holder)
            return self._constants(strict).encode(_value(holder), f"the global {holder.name!r}")

        return self._label(("value", holder), f"value of {holder.name}", describe)

    def _constants(self, strict: bool = False) -> Encoder:
        return ConstantEncoder(self.code, self.methods, strict)

    def _add_effects(self) -> None:
        for module in self._snapshot.with_imports(self._modules):
            try:
                effects = self._names.effects(module)
            except UsageError:  # It does not parse, and nothing reaches it.
                continue
            for statement, changed in effects:
                if not self._reached.isdisjoint(changed):
                    describe = functools.partial(self._statement, module, statement, False)
                    self._label(statement, "statement run on import", describe)


def _value(holder: Global) -> Any:
    return (holder.module.namespace or {})[holder.name]


def _literal(target: Global) -> Any:
    """The value of a global that one literal assignment defines."""
    match target.module.bindings[target.name]:
        case [ast.Assign(targets=[ast.Name()], value=value) | ast.AnnAssign(value=ast.expr() as value)]:
            try:
                return ast.literal_eval(value)
            except (ValueError, TypeError):
                pass
    return _NO_LITERAL


def _is_unsettled(target: Target, holder: Global) -> bool:
    """Whether the live value can be anything but what the source plainly says."""
    if not isinstance(target, Global):
        return False
    statements, value = target.module.bindings[target.name], _value(holder)
    if all(isinstance(statement, syntax.Definition) for statement in statements):
        decorated = any(getattr(statement, "decorator_list", None) for statement in statements)
        return not decorated and getattr(value, "__name__", None) != target.name
    literal = _literal(target)
    return type(literal) is not type(value) or literal is _NO_LITERAL or literal != value


def _is_sole_definition(statements: list[ast.stmt]) -> bool:
    return len(statements) == 1 and isinstance(statements[0], syntax.Definition)


def _bound_only_by_the_script(module: Module) -> set[str]:
    on_import = set(module.statements)
    return {name for name, statements in module.bindings.items() if on_import.isdisjoint(statements)}


def _is_class_variable(kind: type, name: str) -> bool:
    field = getattr(kind, "__dataclass_fields__", {}).get(name)
    return field is not None and "ClassVar" in str(field.type)


def _written_parts(name: str, member: Any) -> Iterator[Any]:
    """The parts of a class member that its author wrote, and not `dataclass`, `Enum` or Python itself."""
    if isinstance(member, property):
        parts: list[Any] = [member.fget, member.fset, member.fdel]
    elif isinstance(member, functools.cached_property):
        parts = [member.func]
    else:
        parts = [getattr(member, "__func__", member)]
    for part in parts:
        part = getattr(part, "__wrapped__", part) if name == "__repr__" else part
        if isinstance(part, types.FunctionType):
            generated = part.__code__.co_filename == "<string>" or part.__module__ in sys.stdlib_module_names
            if not generated and not part.__globals__.get("__name__", "").startswith(
                ("collections", "namedtuple_")
            ):
                yield part
        elif hasattr(part, "__wrapped__"):
            yield part.__wrapped__
        elif (
            part is not None
            and not name.endswith("_")
            and name not in ("_abc_impl", "_fields", "_field_defaults")
        ):
            yield part


def _source_of(code: types.CodeType, module: Module) -> ast.AST:
    in_file = module.path is not None
    tree = module.tree if in_file else ast.parse("".join(linecache.getlines(code.co_filename)))
    node = syntax.find_function(tree, code)
    if node is None and not in_file:
        raise UsageError(f"Python kept no source for {code.co_name}. Define it in a file or a notebook cell.")
    # Other loaders, such as pytest's, rewrite the code on its way in, so it cannot be compared.
    as_written = type((module.namespace or {}).get("__loader__")) is SourceFileLoader and in_file
    if node is None or (as_written and code not in syntax.nested_code(module.code)):
        raise UsageError(
            f"{module.path} has changed since it was imported. Start Python again, or reload it."
        )
    return node
