"""The code that a function reaches, as a digest for each definition.

Functions and classes are known by their source. Variables are known by their source and, where that does
not settle it (a computed or patched value), by their live value too. Each digest covers a definition's
syntax and the labels of what it refers to. Labels are bare names, so no module name enters a hash.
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
from executor.identity.side_effects import SideEffect, effects_of, library_part
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import Chain
from executor.identity.values import ConstantEncoder, ValueOrigin, is_found_by_name, is_project_class
from executor.store.digests import digest

_LOOKS_UP_ANYTHING = {"globals", "eval", "exec"}
_IMPORTS_ANYTHING = {"import_module", "__import__"}


class CodeHasher:
    """Answers, once for each function or class in a launch, what code it reaches.

    It also collects what workers must be given if they are to see what was hashed.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.names = Resolver(snapshot)
        self.live_values: dict[Global, ValueOrigin] = {}
        self.effects: dict[SideEffect, None] = {}
        self.whole_scripts: set[Module] = set()
        self.of = functools.cache(lambda code: _Walk(self).from_(_Walk.code, code))
        self.methods_of = functools.cache(lambda kind: _Walk(self).from_(_Walk.methods, kind))
        self.effects_in = functools.cache(lambda module: effects_of(module, self.names))
        self.running = functools.cache(lambda: [*snapshot.loaded(), *snapshot.script()])


class _Walk:
    """One breadth-first walk.

    `eager` is false beyond an import inside a function, where a module may or may not be loaded yet, and so
    live values must not count. `copied` says that code reaches workers with a copy of the globals it uses.
    """

    def __init__(self, project: CodeHasher) -> None:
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

    def methods(self, kind: type, with_fields: bool = False) -> str | None:
        """The label of a class's behaviour. An instance brings its fields, so their defaults are left out."""
        skipped = set() if with_fields else live.field_names(kind)
        members, statements = [], []
        for base in filter(is_project_class, kind.__mro__):
            members += [(name, part) for name, part in live.written_members(base) if name not in skipped]
            if module := live.module_of_class(self._snapshot, base):
                statements += [(module, each) for each in live.class_attributes(base, module, skipped)]

        def describe() -> Any:
            encoder = self._encoder(ValueOrigin.COMPUTED)
            return [
                [[name, encoder.member(part, self._function)] for name, part in members],
                [self._statement(module, statement, eager=False) for module, statement in statements],
            ]

        return (
            self._label((kind, with_fields), f"{kind.__name__}'s methods", describe)
            if members or statements
            else None
        )

    def _notebook_fields(self, kind: type) -> Iterator[Any]:
        """What a named tuple, dataclass or the like was told of its fields, which its members do not show."""
        for base in filter(is_project_class, kind.__mro__):
            module = live.module_of_class(self._snapshot, base)
            if module and not module.path and (fields := live.declared_fields(base)):
                yield self._encoder(ValueOrigin.COMPUTED).encode(fields, f"{base.__name__}'s fields")
                if statement := notebook.class_source(base, module.namespace or {}):
                    yield syntax.shape(syntax.essence(statement))

    def _label(self, key: Hashable, name: str, describe: Callable[[], Any]) -> str:
        if key not in self._labels:
            self._uses[name] += 1
            self._labels[key] = name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"
            self._pending.append((self._labels[key], describe))
        return self._labels[key]

    def _target(self, target: Target, eager: bool) -> str:
        if isinstance(target, str):
            self._reached.add(library_part(target))
            return target
        self._reached.add(target)
        if isinstance(target, Module):
            return self._label((target, eager), "whole module", lambda: self._whole(target, eager))

        def describe() -> Any:
            return [
                self._statement(target.module, each, eager) for each in target.module.bindings[target.name]
            ]

        return self._label((target, eager), target.name, describe)

    def _whole(self, module: Module, eager: bool) -> Any:
        if module.path and not module.is_python:
            return hashlib.sha256(module.source).hexdigest()
        self._modules[module] = None
        if not module.importable:
            self._project.whole_scripts.add(module)
        stars = [star.module for star in module.imports.get("*", ())]
        return [
            [
                self._reference(module, (name,), eager, not module.importable)
                for name in module.names_on_import
            ],
            [self._target(self._snapshot.find(star) or star, eager) for star in stars],
            [
                self._target(inner, eager=False)
                for inner in self._snapshot.under(module.folders, f"{module.name}.")
            ],
        ]

    def _function(self, function: types.FunctionType) -> str:
        """A function that no global names: a lambda, a closure, a method, or one from a notebook."""
        code, module = function.__code__, self._snapshot.module_of(function.__globals__)
        if module is None:
            return f"{function.__globals__.get('__name__')}.{code.co_qualname}"

        def describe() -> Any:
            node = syntax.essence(live.source_of(code, module))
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
        exported = [(name,) for part in parts if isinstance(part, ast.Global) for name in part.names]
        references: list[Any] = []
        for chain in syntax.chains(node) + exported:
            for origin in (origin for name, origin in own_imports if name == chain[0]):
                targets = self._names.follow(origin, chain[1:])
                references += [
                    [self._target(target, eager=False), self._patched(target)] for target in targets
                ]
            if chain[0] in global_names:
                references.append(self._reference(module, chain, eager, copied))
                if chain[0] in _LOOKS_UP_ANYTHING or chain[:2] == ("sys", "modules"):
                    references.append(self._target(module, eager))
        for call in (part for part in parts if isinstance(part, ast.Call)):
            if _IMPORTS_ANYTHING.intersection(syntax.callee(call)[-1:]):
                references += [self._target(other, False) for other in self._names.imported_by(call, module)]
        return [syntax.shape(node), references]

    def _reference(self, module: Module, chain: Chain, eager: bool, copied: bool) -> Any:
        targets = self._names.resolve(module, chain)
        labels = [self._target(target, eager) for target in targets]
        if not eager:
            return [labels, list(filter(None, map(self._patched, targets)))]
        holder = live.holder_of(self._snapshot, module, chain)
        own = [target for target in targets if isinstance(target, Global)]
        if holder is None or (targets and not any(live.is_unsettled(target, holder) for target in own)):
            return [labels, []]
        if any(target.module.stale_bytecode for target in own) and not (copied and holder.module is module):
            return [labels, []]  # Workers import the newer source, and that is what counts.
        is_patched = any(live.literal_of(target) is not live.NO_LITERAL for target in own)
        origin = (
            ValueOrigin.PATCHED if is_patched else ValueOrigin.COMPUTED if targets else ValueOrigin.SOURCELESS
        )
        return [labels, [self._live_value(holder, origin)]]

    def _patched(self, target: Target) -> str | None:
        """Beyond a late import, only a simple constant can be told to have been replaced."""
        if not isinstance(target, Global) or target.name not in (target.module.namespace or ()):
            return None
        simple = isinstance(live.literal_of(target), int | float | str | None)
        replaced = simple and live.is_unsettled(target, target) and not target.module.stale_bytecode
        return self._live_value(target, ValueOrigin.PATCHED) if replaced else None

    def _live_value(self, holder: Global, origin: ValueOrigin) -> str:
        def describe() -> Any:
            self._project.live_values[holder] = origin
            return self._encoder(origin).encode(live.value_of(holder), f"the global {holder.name!r}")

        return self._label(("value", holder), f"value of {holder.name}", describe)

    def _encoder(self, origin: ValueOrigin) -> ConstantEncoder:
        return ConstantEncoder(self.code, self.methods, origin)

    def _add_effects(self) -> None:
        imported = self._snapshot.with_imports(self._modules)
        # To change one of these, a module must name one. A look at its text spares parsing all the rest.
        words = [re.escape(module.name.rpartition(".")[2]) for module in imported if module.source.strip()]
        names_one = re.compile(rf"\b({'|'.join(words)})\b".encode()).search
        running = sorted(set(self._project.running()) - set(imported), key=lambda module: module.name)
        bystanders = [module for module in running if not module.importable or names_one(module.source)]
        for module in imported + bystanders:
            for effect in self._project.effects_in(module):
                # A module that the step does not import counts only for what no live value would show.
                counts = (
                    module in imported
                    or effect.changes_imported_code
                    or (effect.changes_a_library and not module.importable)
                )
                if counts and not self._reached.isdisjoint(effect.changes):
                    self._project.effects[effect] = None
                    eager = not module.importable and effect.changes_imported_code | effect.changes_a_library
                    self._label(
                        effect, "statement run on import", functools.partial(self._effect, effect, eager)
                    )

    def _effect(self, effect: SideEffect, eager: bool) -> Any:
        return self._statement(effect.module, effect.statement, eager)
