"""Hashes the code that a function uses, transitively, as one digest per definition.

Functions and classes are hashed by their source. Variables are hashed by their source and, if computed or
patched, by their live value too. A digest covers a definition's syntax and the labels of what it refers to.
Labels are bare names, so no module name enters a hash. Their wording is hashed: never change it.
"""

import ast
import functools
import hashlib
import re
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from executor.identity import live, notebook, syntax
from executor.identity.modules import Module
from executor.identity.public_names import hashed_name
from executor.identity.resolver import Global, Resolver, Target
from executor.identity.side_effects import SideEffect, library_scope, side_effects_of
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import DottedName
from executor.identity.values import ConstantEncoder, ValueOrigin, is_found_by_name, is_project_class
from executor.store.digests import digest

_DYNAMIC_LOOKUPS = {"globals", "eval", "exec"}
_DYNAMIC_IMPORTS = {"import_module", "__import__"}


class CodeHasher:
    """Hashes each function or class once per launch.

    It also collects the live values and side effects that workers need in order to run what was hashed.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.resolver = Resolver(snapshot)
        self.live_values: dict[Global, ValueOrigin] = {}
        self.effects: dict[SideEffect, None] = {}
        self.whole_scripts: set[Module] = set()
        self.of = functools.cache(lambda code: _Traversal(self).run(_Traversal.code, code))
        self.methods_of = functools.cache(lambda cls: _Traversal(self).run(_Traversal.methods, cls))
        self.effects_in = functools.cache(lambda module: side_effects_of(module, self.resolver))
        self.running = functools.cache(lambda: [*snapshot.loaded(), *snapshot.script()])


class _Traversal:
    """One breadth-first traversal of a definition's dependencies.

    `eager` is false behind an import inside a function: that module may not be loaded yet, so its live
    values must not count. `copied` means that workers get the code with a copy of the globals it uses.
    """

    def __init__(self, hasher: CodeHasher) -> None:
        self._hasher, self._snapshot, self._resolver = hasher, hasher.snapshot, hasher.resolver
        self._labels: dict[Hashable, str] = {}
        self._uses: Counter[str] = Counter()
        self._pending: deque[tuple[str, Callable[[], Any]]] = deque()
        self._used: set[Target] = set()
        self._modules: dict[Module, None] = {}

    def run(self, start: Callable[["_Traversal", Any], Any], value: Any) -> dict[str, str]:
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
        owner = sys.modules.get(getattr(value, "__module__", None) or type(value).__module__)
        name = getattr(value, "__qualname__", value.__name__)
        if is_found_by_name(value) and owner:
            module = self._snapshot.module_of(vars(owner))
            if module is None:
                return hashed_name(owner.__name__, name)
            if name.partition(".")[0] in module.bindings:
                return self._target(Global(module, name.partition(".")[0]), eager=True)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type) and is_project_class(value):
            bases = [base.__name__ for base in value.__mro__]
            return self._label(
                value,
                value.__name__,
                lambda: [bases, self.methods(value, with_fields=True), *self._notebook_fields(value)],
            )
        return self.code(value.__wrapped__) if hasattr(value, "__wrapped__") else f"{value.__module__}.{name}"

    def methods(self, cls: type, with_fields: bool = False) -> str | None:
        """The label of a class's methods. An instance carries its field values, so defaults are left out."""
        skipped = set() if with_fields else live.field_names(cls)
        members, statements = [], []
        for base in filter(is_project_class, cls.__mro__):
            members += [(name, part) for name, part in live.user_members(base) if name not in skipped]
            if module := live.module_of_class(self._snapshot, base):
                statements += [(module, each) for each in live.class_attributes(base, module, skipped)]

        def describe() -> Any:
            encoder = self._encoder(ValueOrigin.COMPUTED)
            return [
                [[name, encoder.member(part, self._function)] for name, part in members],
                [self._statement(module, statement, eager=False) for module, statement in statements],
            ]

        if not (members or statements):
            return None
        return self._label((cls, with_fields), f"{cls.__name__}'s methods", describe)

    def _notebook_fields(self, cls: type) -> Iterator[Any]:
        """Encode the field declarations of a notebook's dataclass or named tuple, which members omit."""
        for base in filter(is_project_class, cls.__mro__):
            module = live.module_of_class(self._snapshot, base)
            if module and not module.path and (fields := live.declared_fields(base)):
                yield self._encoder(ValueOrigin.COMPUTED).encode(fields, f"{base.__name__}'s fields")
                if statement := notebook.class_source(base, module.namespace or {}):
                    yield syntax.dump(syntax.strip(statement))

    def _label(self, key: Hashable, name: str, describe: Callable[[], Any]) -> str:
        if key not in self._labels:
            self._uses[name] += 1
            self._labels[key] = name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"
            self._pending.append((self._labels[key], describe))
        return self._labels[key]

    def _target(self, target: Target, eager: bool) -> str:
        if isinstance(target, str):
            self._used.add(library_scope(target))
            return target
        self._used.add(target)
        if isinstance(target, Module):
            return self._label((target, eager), "whole module", lambda: self._whole_module(target, eager))

        def describe() -> Any:
            statements = target.module.bindings[target.name]
            return [self._statement(target.module, statement, eager) for statement in statements]

        return self._label((target, eager), target.name, describe)

    def _whole_module(self, module: Module, eager: bool) -> Any:
        if module.path and not module.is_python:
            return hashlib.sha256(module.source).hexdigest()
        self._modules[module] = None
        if not module.importable:
            self._hasher.whole_scripts.add(module)
        stars = [star.module for star in module.imports.get("*", ())]
        submodules = self._snapshot.under(module.folders, f"{module.name}.")
        copied = not module.importable
        return [
            [self._reference(module, (name,), eager, copied) for name in module.names_on_import],
            [self._target(self._snapshot.find(star) or star, eager) for star in stars],
            [self._target(submodule, eager=False) for submodule in submodules],
        ]

    def _function(self, function: types.FunctionType) -> str:
        """The label of a function with no global name: a lambda, closure, method or notebook function."""
        code, module = function.__code__, self._snapshot.module_of(function.__globals__)
        if module is None:
            return f"{function.__globals__.get('__name__')}.{code.co_qualname}"

        def describe() -> Any:
            node = syntax.strip(live.source_of(code, module))
            return self._syntax(module, node, syntax.global_names(code), eager=True, copied=True)

        return self._label((code, module), code.co_name, describe)

    def _statement(self, module: Module, statement: ast.stmt, eager: bool) -> Any:
        node: Any = syntax.strip(statement)
        global_names = syntax.global_names(syntax.compiled(node))
        return self._syntax(module, node, global_names, eager, not module.importable)

    def _syntax(
        self, module: Module, node: ast.AST, global_names: set[str], eager: bool, copied: bool
    ) -> Any:
        self._modules[module] = None
        parts = list(ast.walk(node))
        own_imports = [pair for part in parts for pair in syntax.imports(part, module.package)]
        exported = [(name,) for part in parts if isinstance(part, ast.Global) for name in part.names]
        references: list[Any] = []
        for dotted in syntax.dotted_names(node) + exported:
            for origin in (origin for name, origin in own_imports if name == dotted[0]):
                targets = self._resolver.follow(origin, dotted[1:])
                references += [[self._target(each, eager=False), self._patched(each)] for each in targets]
            if dotted[0] in global_names:
                references.append(self._reference(module, dotted, eager, copied))
                if dotted[0] in _DYNAMIC_LOOKUPS or dotted[:2] == ("sys", "modules"):
                    references.append(self._target(module, eager))
        for call in (part for part in parts if isinstance(part, ast.Call)):
            if _DYNAMIC_IMPORTS.intersection(syntax.callee(call)[-1:]):
                references += [
                    self._target(other, False) for other in self._resolver.imported_by(call, module)
                ]
        return [syntax.dump(node), references]

    def _reference(self, module: Module, dotted: DottedName, eager: bool, copied: bool) -> Any:
        targets = self._resolver.resolve(module, dotted)
        labels = [self._target(target, eager) for target in targets]
        if not eager:
            return [labels, list(filter(None, map(self._patched, targets)))]
        holder = live.find_global(self._snapshot, module, dotted)
        own = [target for target in targets if isinstance(target, Global)]
        if holder is None or (targets and not any(live.may_differ(target, holder) for target in own)):
            return [labels, []]
        if any(target.module.stale_bytecode for target in own) and not (copied and holder.module is module):
            return [labels, []]  # Workers import the newer source, so hash that.
        is_patched = any(live.literal_of(target) is not live.NO_LITERAL for target in own)
        origin = (
            ValueOrigin.PATCHED if is_patched else ValueOrigin.COMPUTED if targets else ValueOrigin.SOURCELESS
        )
        return [labels, [self._live_value(holder, origin)]]

    def _patched(self, target: Target) -> str | None:
        """The label of a patched constant behind a late import, where only scalars can be checked."""
        if not isinstance(target, Global) or target.name not in (target.module.namespace or ()):
            return None
        simple = isinstance(live.literal_of(target), int | float | str | None)
        replaced = simple and live.may_differ(target, target) and not target.module.stale_bytecode
        return self._live_value(target, ValueOrigin.PATCHED) if replaced else None

    def _live_value(self, holder: Global, origin: ValueOrigin) -> str:
        def describe() -> Any:
            self._hasher.live_values[holder] = origin
            return self._encoder(origin).encode(live.value_of(holder), f"the global {holder.name!r}")

        return self._label(("value", holder), f"value of {holder.name}", describe)

    def _encoder(self, origin: ValueOrigin) -> ConstantEncoder:
        return ConstantEncoder(self.code, self.methods, origin)

    def _add_effects(self) -> None:
        imported = self._snapshot.with_imports(self._modules)
        # A module can patch one of these only by naming it, so a text search avoids parsing the rest.
        words = [re.escape(module.name.rpartition(".")[2]) for module in imported if module.source.strip()]
        mentions_one = re.compile(rf"\b({'|'.join(words)})\b".encode()).search
        running = sorted(set(self._hasher.running()) - set(imported), key=lambda module: module.name)
        unimported = [module for module in running if not module.importable or mentions_one(module.source)]
        for module in imported + unimported:
            for effect in self._hasher.effects_in(module):
                # A module that the step does not import counts only for what no live value would show.
                counts = (
                    module in imported
                    or effect.changes_imported_code
                    or (effect.changes_a_library and not module.importable)
                )
                if counts and not self._used.isdisjoint(effect.changes):
                    self._hasher.effects[effect] = None
                    eager = not module.importable and effect.changes_imported_code | effect.changes_a_library
                    describe = functools.partial(self._statement, effect.module, effect.statement, eager)
                    self._label(effect, "statement run on import", describe)
