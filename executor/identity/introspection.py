"""Finds where code reads docstrings or annotations, which count only then."""

import ast
from collections.abc import Iterable, Iterator
from enum import StrEnum

from executor.identity import live, notebook, syntax
from executor.identity.modules import Module
from executor.identity.resolver import Resolver, Target
from executor.identity.syntax import DottedName

type Documented = syntax.Definition | ast.Module


class Metadata(StrEnum):
    """The values are hashed, as labels."""

    DOCSTRINGS = "docstring"
    ANNOTATIONS = "annotations"


_ATTRIBUTES = {
    "__doc__": Metadata.DOCSTRINGS,
    **dict.fromkeys(("__annotations__", "annotation", "return_annotation"), Metadata.ANNOTATIONS),
}
_FUNCTIONS = {
    "getdoc": Metadata.DOCSTRINGS,
    **dict.fromkeys(("get_type_hints", "get_annotations", "signature"), Metadata.ANNOTATIONS),
}
# Library functions, decorators and keywords that describe a definition to a model, by both.
_DESCRIBERS = {"getsource", "get_json_schema", "model_json_schema", "json_schema", "bind_tools"}
_DESCRIBING_DECORATORS = {"tool", "function_tool"}
_DESCRIBING_KEYWORDS = {"tools", "response_format", "response_model", "text_format"}


class MetadataReads:
    """Collects the definitions that a step reaches, and the reads of their metadata."""

    def __init__(self, resolver: Resolver, of_anything: Iterable[Metadata]) -> None:
        self.of_anything = set(of_anything)  # The kinds that are read of an unknown definition.
        self._resolver = resolver
        self._reached: dict[Documented, Module] = {}
        self._named: list[tuple[Metadata, Documented, Module]] = []

    def visit(self, module: Module, node: ast.AST) -> None:
        self._reached |= {each: module for each in _definitions_in(node) if not is_step(each)}
        for kind, subject in _reads(node):
            targets = [] if subject is None else self._resolver.resolve(module, subject)
            named = [(kind, *pair) for target in targets for pair in _named(target, subject or ())]
            is_a_librarys = targets and all(isinstance(target, str) for target in targets)
            inherits = kind is Metadata.DOCSTRINGS and not all(ast.get_docstring(n) for _, n, _ in named)
            if inherits or not (named or is_a_librarys):
                self.of_anything.add(kind)
            self._named += named

    def visit_class(self, module: Module, cls: type) -> None:
        """Note a class that is reached through an instance, and so not by its statement."""
        if module.path:
            self._reached[ast.ClassDef(cls.__name__, [], [], live.class_body(cls, module), [], [])] = module
        elif node := notebook.class_source(cls, module.namespace or {}):
            self._reached[node] = module

    def read(self) -> list[tuple[Metadata, Documented, Module]]:
        """Each definition whose metadata may be read, with its kind."""
        unnamed = [(kind, *pair) for kind in sorted(self.of_anything) for pair in self._reached.items()]
        return self._named + unnamed


def _reads(node: ast.AST) -> Iterator[tuple[Metadata, DottedName | None]]:
    """Each kind of metadata that `node` reads, and of what: a name, () for the module, or None if unknown."""
    parts = list(ast.walk(node))
    unread = {id(each) for part in parts for each in _only_passed_on(part)}
    for part in (part for part in parts if id(part) not in unread):
        match part:
            case ast.Attribute(owner, name, ast.Load()) if name in _ATTRIBUTES:
                yield _ATTRIBUTES[name], syntax.dotted_name(owner) or None
            case ast.Name("__doc__", ast.Load()):
                yield Metadata.DOCSTRINGS, ()
            case ast.Constant(str(name)) if name.startswith("__") and name in _ATTRIBUTES:  # getattr
                yield _ATTRIBUTES[name], None
            case ast.Call(_, [subject, *_]) if _last_name(part) in _FUNCTIONS:
                yield _FUNCTIONS[_last_name(part)], syntax.dotted_name(subject) or None
            case _ if _describes(part):
                yield from ((kind, None) for kind in Metadata)


def _definitions_in(node: ast.AST) -> list[syntax.Definition]:
    return [part for part in ast.walk(node) if isinstance(part, syntax.Definition)]


def _named(target: Target, subject: DottedName) -> list[tuple[Documented, Module]]:
    """The definitions that `subject`, which resolves to `target`, may name. None for an instance."""
    if isinstance(target, Module):
        return [(target.tree, target)]
    if isinstance(target, str):
        return []
    found = [each for statement in target.module.bindings[target.name] for each in _definitions_in(statement)]
    return [(each, target.module) for each in found if each.name == subject[-1]]


def is_step(node: syntax.Definition) -> bool:
    return "step" in map(_last_name, node.decorator_list)


def annotations(node: Documented) -> ast.Dict:
    """A function's annotations, as one expression. Those of a class's fields are part of its syntax."""
    if not isinstance(node, syntax.Function):
        return ast.Dict([], [])
    found = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    given = {name: hint for name, hint in (found | {"return": node.returns}).items() if hint}
    return ast.Dict([ast.Constant(name) for name in given], list(given.values()))


def _describes(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        keywords = {keyword.arg for keyword in node.keywords}
        return _last_name(node) in _DESCRIBERS or not keywords.isdisjoint(_DESCRIBING_KEYWORDS)
    if isinstance(node, ast.ClassDef) and "Signature" in map(_last_name, node.bases):  # DSPy's prompts.
        return True
    return not _DESCRIBING_DECORATORS.isdisjoint(map(_last_name, getattr(node, "decorator_list", ())))


def _only_passed_on(node: ast.AST) -> list[ast.AST]:
    """The reads in `node` that change no result: a wrapper's copy, parameters' names alone, or help text."""
    match node:
        case ast.Assign([ast.Attribute(attr=written)], ast.Attribute(attr=read) as value) if written == read:
            return [value]
        case ast.Attribute(ast.Call() as call, "parameters" | "bind") if _last_name(call) == "signature":
            return [call]
        case ast.Call() if _last_name(node) in ("ArgumentParser", "add_parser", "add_argument"):
            return list(ast.walk(node))
    return []


def _last_name(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")
