"""Hashes the code that a function uses, transitively, as one digest per definition.

Functions and classes are hashed by their source. Variables are hashed by their source and, if computed or
patched, by their live value too, as are computed defaults and class attributes. A digest covers a
definition's syntax and the labels of what it refers to. Labels are bare names, so no module name enters a
hash. Their wording is hashed: never change it.
"""

import ast
import functools
import hashlib
import io
import re
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from executor.identity import introspection, live, notebook, syntax
from executor.identity.computed import ComputedValues
from executor.identity.derivation import Derivations, Derived
from executor.identity.edits import Edits
from executor.identity.introspection import Metadata
from executor.identity.modules import Module
from executor.identity.objects import is_handle
from executor.identity.outlines import OutlineEncoder, ValueOrigin
from executor.identity.public_names import hashed_name
from executor.identity.resolver import Global, Resolver, Target
from executor.identity.side_effects import SideEffect, TopLevelEffects, is_a_test
from executor.identity.slicing import Slice
from executor.identity.snapshot import Snapshot
from executor.identity.syntax import DottedName
from executor.identity.values import ContentEncoder, is_found_by_name, is_project_class
from executor.store.digests import digest

_DYNAMIC_LOOKUPS = {"globals", "eval", "exec"}
_DYNAMIC_IMPORTS = {"import_module", "__import__"}
_RUNS_LATER = syntax.Definition | ast.Lambda | ast.GeneratorExp
_EFFECT = "statement run on import"
_NOTHING = object()  # What a label describes if it turns out to add nothing.


class CodeHasher:
    """Hashes each function or class once per launch.

    It also collects the live values and side effects that workers need in order to run what was hashed.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.resolver = Resolver(snapshot)
        self.live_values: dict[Global, ValueOrigin] = {}
        self.effects: dict[SideEffect, bool] = {}  # Those hashed, and whether a worker must repeat each.
        self.eager_modules: dict[Module, None] = {}
        self.whole_scripts: set[Module] = set()
        self.derivations = Derivations(snapshot, self.resolver)
        self.edits = Edits(lambda version: CodeHasher(version).of_name)
        self.libraries: dict[Any, set[str]] = {}  # The top-level packages that each hashed function uses.
        self.reads: dict[Any, frozenset[Metadata]] = {}  # What each may read of the code that it is given.
        self.of = functools.cache(functools.partial(self._hash, _Traversal.code))
        self.methods_of = functools.cache(functools.partial(self._hash, _Traversal.methods))
        self.of_name = functools.partial(self._hash, _Traversal.named)
        self.top_level = TopLevelEffects(snapshot, self.resolver)
        self.running = self.top_level.running
        self.settings_of = functools.cache(functools.partial(self._hash, _Traversal.settings))

    def _hash(self, start: Callable[..., Any], value: Any, reads: Iterable[Metadata] = ()) -> dict[str, str]:
        """Digest what `value` uses. `reads` is the metadata that its caller reads."""
        traversal = _Traversal(self, reads)
        digests = traversal.run(start, value)
        if not reads:
            self.reads[value] = frozenset(traversal.metadata.of_anything)
        self.libraries.setdefault(value, set()).update(traversal.libraries)
        return digests


class _Traversal:
    """One breadth-first traversal of a definition's dependencies.

    `eager` is false behind an import inside a function: that module may not be loaded yet, so its live
    values must not count. `copied` means that workers get the code with a copy of the globals it uses.
    """

    def __init__(self, hasher: CodeHasher, reads: Iterable[Metadata]) -> None:
        self.metadata = introspection.MetadataReads(hasher.resolver, reads)
        self.libraries: set[str] = set()
        self._hasher, self._snapshot, self._resolver = hasher, hasher.snapshot, hasher.resolver
        self._labels: dict[Hashable, str] = {}
        self._uses: Counter[str] = Counter()
        self._pending: deque[tuple[str, Callable[[], Any]]] = deque()
        self._used: set[Target] = set()
        self._library_names: set[str] = set()
        self._sliced: dict[Global, ast.stmt] = {}  # Functions that only the top level calls.
        self._labelled_slices: set[SideEffect] = set()
        self._settings_only = False
        self._modules: dict[Module, None] = {}
        self._edits: dict[str, str] = {}
        self._partial: set[Global] = set()

    def run(self, start: Callable[["_Traversal", Any], Any], value: Any) -> dict[str, str]:
        found = start(self, value)
        if not self._pending:
            return ({"": digest(found)} if found else {}) | self._edits
        digests = {}
        while self._pending:
            label, describe = self._pending.popleft()
            if (description := describe()) is not _NOTHING:
                digests[label] = digest(description)
            if not self._pending:
                self._add_metadata()
            if not self._pending:
                self._add_effects()
        return digests | self._edits

    def settings(self, libraries: tuple[str, ...]) -> None:
        """Label the statements that set an option of these libraries, and no other side effect."""
        self._settings_only = True
        for effect in self._hasher.top_level.effects():
            if any(change.is_about(libraries) for change in effect.library):
                self._add_slice(effect, effect.narrow_slice())

    def named(self, dotted: str) -> list[str]:
        """The labels of what a dotted name refers to, in a package that need not be imported."""
        package, *rest = dotted.split(".")
        targets = self._resolver.follow(syntax.Import(package), tuple(name for name in rest if name != "*"))
        return [self._target(target, eager=False) for target in targets]

    def code(self, value: Any) -> str:
        """The label of a live function, class or module."""
        if isinstance(value, types.ModuleType):
            return self._target(self._snapshot.module_of(vars(value)) or value.__name__, eager=True)
        owner = sys.modules.get(getattr(value, "__module__", None) or type(value).__module__)
        name = getattr(value, "__qualname__", value.__name__)
        if is_found_by_name(value) and owner:
            module = self._snapshot.module_of(vars(owner))
            if module is None:
                self._use_library(f"{owner.__name__}.{name}")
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
            members += [(base, name, part) for name, part in live.user_members(base) if name not in skipped]
            if module := live.module_of_class(self._snapshot, base):
                statements += [(module, each) for each in live.class_attributes(base, module, skipped)]
                self.metadata.visit_class(module, base)

        def describe() -> Any:
            return [
                [[name, self._member(base, name, part)] for base, name, part in members],
                [self._statement(module, statement, eager=False) for module, statement in statements],
            ]

        if not (members or statements):
            return None
        return self._label((cls, with_fields), f"{cls.__name__}'s methods", describe)

    def _member(self, cls: type, name: str, part: Any) -> Any:
        encoder, path = self._encoder(ValueOrigin.COMPUTED), f"{cls.__name__}.{name}"
        module, is_function = live.module_of_class(self._snapshot, cls), isinstance(part, types.FunctionType)
        if is_function:
            outline = [self._function(part), encoder.captured(part, part.__name__)]
        else:
            outline = encoder.encode(part, f"the class attribute {path}")
        if encoder.is_partial and not (module and self._is_determined(cls, module, path)):
            self._content((cls, name, id(part)), path, part, module)
        return outline

    def _is_determined(self, cls: type, module: Module, path: str) -> bool:
        """Whether a class's source alone determines the member at `path`."""
        body: Any = [syntax.strip(statement) for statement in live.class_body(cls, module)]
        computed = ComputedValues(self._hasher.derivations, module).in_class(body, cls, cls.__name__)
        is_computed = any(re.match(rf"{re.escape(path)}\b", each.name) for each in computed)
        return bool(body) and "<locals>" not in cls.__qualname__ and not is_computed

    def _notebook_fields(self, cls: type) -> Iterator[Any]:
        """Encode the field declarations of a notebook's dataclass or named tuple, which members omit."""
        for base in filter(is_project_class, cls.__mro__):
            module = live.module_of_class(self._snapshot, base)
            if module and not module.path and (fields := live.declared_fields(base)):
                encoder, name = self._encoder(ValueOrigin.COMPUTED), f"{base.__name__}'s fields"
                yield encoder.encode(fields, name)
                if encoder.is_partial:
                    self._content((base, "fields"), name, fields, module)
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
            self._library_names.add(target)
            self._use_library(target)
            return target
        self._used.add(target)
        if eager:
            self._hasher.eager_modules[target if isinstance(target, Module) else target.module] = None
        if isinstance(target, Module):
            return self._label((target, eager), "whole module", lambda: self._whole_module(target, eager))

        def describe() -> Any:
            if target in self._sliced:
                return [self._statement(target.module, self._sliced[target], eager)]
            statements = target.module.bindings[target.name]
            binds = not _hides_its_inputs(live.value_of(target))
            described = [self._statement(target.module, each, eager, binds) for each in statements]
            if eager and not target.module.stale_bytecode:
                self._add_computed(target)
            return described

        return self._label((target, eager), target.name, describe)

    def _use_library(self, name: str) -> None:
        self.libraries.add(name.partition(".")[0])
        self._edits |= self._hasher.edits.reached_by(name)

    def _add_computed(self, target: Global) -> None:
        """Hash what a definition computes on import, and the variables that a handle is made from."""
        module = target.module
        nodes = (node for each in module.bindings[target.name] for node in syntax.at_import_time(each))
        definitions = [each for each in nodes if isinstance(each, syntax.Definition)]
        if target.name not in (module.namespace or ()):
            return
        finder, value = ComputedValues(self._hasher.derivations, module), live.value_of(target)
        for statement in module.bindings[target.name] if _hides_its_inputs(value) else ():
            if variables := self._hasher.derivations.variables_in(statement, module):
                self._content((target, statement), target.name, variables, module)
        for node in (each for each in definitions if each.name == target.name):
            for computed in finder.of(syntax.strip(node), value, target.name):
                self._content((target, computed.name), computed.name, computed.value, module)
                holders = (Global(module, name) for name in computed.stored_in)
                stored = (holder for holder in holders if live.value_of(holder) is not None)
                self._hasher.live_values |= dict.fromkeys(stored, ValueOrigin.CONTENT)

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
            source = live.source_of(code, module)
            self.metadata.visit(module, source)
            return self._syntax(
                module, syntax.strip(source), syntax.global_names(code), eager=True, copied=True
            )

        return self._label((code, module), code.co_name, describe)

    def _statement(self, module: Module, statement: ast.stmt, eager: bool, binds: bool = False) -> Any:
        """Describe a statement. With `binds`, it is here for the sake of a global whose value is hashed."""
        node: Any = syntax.strip(statement)
        # That global's live value shows all that the statement took from its inputs: in `N = len(TABLE)`, or
        # in `args = parser.parse_args()`, the content of the object on the right does not matter.
        is_spent = binds and eager and not any(isinstance(part, _RUNS_LATER) for part in ast.walk(node))
        if not is_spent:
            self.metadata.visit(module, statement)
        global_names = syntax.global_names(syntax.compiled(node))
        return self._syntax(module, node, global_names, eager, not module.importable, is_spent)

    def _syntax(
        self,
        module: Module,
        node: ast.AST,
        global_names: set[str],
        eager: bool,
        copied: bool,
        is_spent: bool = False,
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
                references.append(self._reference(module, dotted, eager, copied, is_spent))
                if dotted[0] in _DYNAMIC_LOOKUPS or dotted[:2] == ("sys", "modules"):
                    references.append(self._target(module, eager))
        for call in (part for part in parts if isinstance(part, ast.Call)):
            if _DYNAMIC_IMPORTS.intersection(syntax.callee(call)[-1:]):
                references += [
                    self._target(other, False) for other in self._resolver.imported_by(call, module)
                ]
        return [syntax.dump(node), references]

    def _reference(
        self, module: Module, dotted: DottedName, eager: bool, copied: bool, is_spent: bool = False
    ) -> Any:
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
        is_as_defined = len(own) == 1 and live.value_of(own[0]) is live.value_of(holder)
        derived = self._hasher.derivations.of_global(own[0]) if is_as_defined else None
        return [labels, [self._live_value(holder, origin, derived, with_content=not (derived or is_spent))]]

    def _patched(self, target: Target) -> str | None:
        """The label of a patched constant behind a late import, where only scalars can be checked."""
        if not isinstance(target, Global) or target.name not in (target.module.namespace or ()):
            return None
        simple = isinstance(live.literal_of(target), int | float | str | None)
        replaced = simple and live.may_differ(target, target) and not target.module.stale_bytecode
        return self._live_value(target, ValueOrigin.PATCHED) if replaced else None

    def _live_value(
        self, holder: Global, origin: ValueOrigin, derived: Derived | None = None, with_content: bool = True
    ) -> str:
        value = derived.neutral if derived else live.value_of(holder)

        def outline() -> Any:
            self._hasher.live_values.setdefault(holder, origin)
            encoder = self._encoder(origin)
            encoded = encoder.encode(value, f"the global {holder.name!r}")
            self._partial |= {holder} if encoder.is_partial else set()
            return encoded

        def content() -> Any:
            if holder not in self._partial:
                return _NOTHING
            self._hasher.live_values[holder] = ValueOrigin.CONTENT
            return self._encode_content(value, f"the global {holder.name!r}", holder.module)

        label = self._label(("value", holder), f"value of {holder.name}", outline)
        if with_content:
            self._label(("content", holder), f"content of {holder.name}", content)
        return label

    def _content(self, key: Hashable, name: str, value: Any, module: Module | None) -> None:
        self._label(key, f"content of {name}", lambda: self._encode_content(value, name, module))

    def _encode_content(self, value: Any, where: str, module: Module | None) -> Any:
        return ContentEncoder(self.code, self.methods, file=module.path if module else None).encode(
            value, where
        )

    def _encoder(self, origin: ValueOrigin) -> OutlineEncoder:
        return OutlineEncoder(self.code, self.methods, origin)

    def _add_metadata(self) -> None:
        for kind, node, module in self.metadata.read():
            self._metadata(kind, node, module)

    def _metadata(self, kind: Metadata, node: introspection.Documented, module: Module) -> None:
        name = f"{kind} of {getattr(node, 'name', 'a module')}"
        if kind is Metadata.DOCSTRINGS and (text := ast.get_docstring(node, clean=False)):
            self._label((kind, name, text), name, lambda: text)
        elif kind is Metadata.ANNOTATIONS and (hints := introspection.annotations(node)).keys:
            names = {dotted[0] for dotted in syntax.dotted_names(hints)}
            self._label((kind, node), name, lambda: self._syntax(module, hints, names, True, False))

    def _add_effects(self) -> None:
        if self._settings_only:
            return
        imported = self._snapshot.with_imports(self._modules)
        running = sorted(set(self._hasher.running()) - set(imported), key=lambda module: module.name)
        lists_subclasses = any(b"__subclasses__" in module.source for module in imported)
        for module in imported + [module for module in running if not is_a_test(module)]:
            for effect in self._hasher.top_level.of(module):
                changed = self._used & (effect.changes | effect.bases if lists_subclasses else effect.changes)
                if changed:
                    self._add_change(effect, changed, module in imported)
                if any(change.is_used_by(self._library_names) for change in effect.library):
                    self._add_slice(effect, effect.slice)
                elif any(change.may_affect(self._library_names) for change in effect.library):
                    self._add_slice(effect, effect.narrow_slice())

    def _add_change(self, effect: SideEffect, changed: set[Target], is_imported: bool) -> None:
        """Hash a statement that changes globals which the step uses."""
        # A module that the step does not import counts only for what no live value would show.
        is_late = any(
            isinstance(t, Global) and t.module is not effect.module and (t, True) not in self._labels
            for t in changed
        )
        is_unseen = effect.changes_imported_code or is_late or effect.is_plain_subclass
        if not (is_imported or is_unseen):
            return
        self._hasher.effects[effect] = self._hasher.effects.get(effect) or is_unseen
        if isinstance(effect.statement, ast.ClassDef):  # Its own subclasses count too.
            self._used.add(Global(effect.module, effect.statement.name))
        if effect.slice and effect.is_in_function:
            self._add_slice(effect, effect.slice)
        else:
            eager = not effect.module.importable and (effect.changes_imported_code or bool(effect.library))
            describe = functools.partial(self._statement, effect.module, effect.statement, eager)
            self._label((effect, syntax.dump(effect.statement)), _EFFECT, describe)

    def _add_slice(self, effect: SideEffect, found: Slice | None) -> None:
        """Hash as much of a statement as changes the process."""
        assert found
        self._hasher.effects[effect] = True
        self._sliced |= {name: node for name, node in found.functions.items() if name not in self._used}

        def describe() -> Any:
            described = self._statement(
                effect.module, found.statement, eager=effect.is_in_script or not effect.module.importable
            )
            where = f"a variable that line {found.statement.lineno} of {effect.module.path} reads"
            return (
                [described, self._encode_content(found.values, where, effect.module)]
                if found.values
                else described
            )

        if effect not in self._labelled_slices:
            self._labelled_slices.add(effect)
            self._label((effect, syntax.dump(found.statement)), _EFFECT, describe)


def _hides_its_inputs(value: Any) -> bool:
    """Whether `value` is a handle such as a client, whose settings only its statement shows."""
    return is_handle(value) and not isinstance(value, io.IOBase)
