"""Parses a step's identity, from the graph or from a stored claim, into a tree that can be compared."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

from executor.identity.graph import Node
from executor.store.digests import canonical, digest
from executor.store.records import Claim
from stepwell_common.secrets import MASK, scrub

VERSION = "version="  # The key in `Term.code` of a function that declares a version.


class Kind(Enum):
    VALUE = auto()
    SOURCE = auto()
    PROGRAM = auto()  # The files of an external program: a source that counts as code.
    STEP = auto()
    SEQUENCE = auto()
    MAPPING = auto()
    RECORD = auto()
    FUNCTION = auto()


@dataclass(frozen=True, slots=True)
class Term:
    """One value in a step's identity, with the values and the code inside it."""

    kind: Kind
    label: str  # A value as it may be printed, a location, a pair of brackets, or a definition's name.
    exact: str = ""  # A value as it was given, a source's pin, or a step's hash. Never printed.
    children: Mapping[str, "Term"] = field(default_factory=dict)  # Keyed by path suffix.
    code: Mapping[str, str] = field(default_factory=dict)  # A digest for each definition that it uses.

    def walk(self, path: str = "") -> Iterator[tuple[str, "Term"]]:
        yield path, self
        for key, child in self.children.items():
            yield from child.walk(path + key)


@dataclass(frozen=True, eq=False)
class Version:
    """A step at one hash, from the current graph or from the store."""

    hash: str
    name: str
    identity: dict[str, Any]
    inputs: tuple[str, ...]
    locations: dict[str, str]  # Each source's location, by its pin.
    script: str | None

    @classmethod
    def of_node(cls, node: Node, script: str | None) -> Self:
        locations = {source.pinned: source.location for source in node.sources}
        return cls(node.hash, node.name, node.identity, node.inputs, locations, script)

    @classmethod
    def of_claim(cls, claim: Claim) -> Self:
        locations = {pin: location for location, pin in claim.provenance.get("sources", {}).items()}
        script = script_in(claim.provenance.get("command", []))
        return cls(claim.hash, claim.name, claim.identity, tuple(claim.inputs), locations, script)

    @property
    def function(self) -> str:
        return self.identity["function"]

    @cached_property
    def root(self) -> Term:
        identity = self.identity
        children = self._fields(identity["arguments"]) | self._captured(identity)
        if self.function == "command" and children.keys() >= {".argv", ".code"}:
            children |= self._command(children[".code"], identity["arguments"]["argv"])
        code = {VERSION: identity["version"]} if "version" in identity else identity["code"]
        code = code | identity.get("edits", {})
        return Term(Kind.FUNCTION, self.function, children=children, code=code)

    @cached_property
    def definitions(self) -> dict[str, str]:
        """A digest for each definition that the step or its arguments use."""
        found: dict[str, str] = {}
        for _, term in self.root.walk():
            code = {term.label: term.exact} if term.kind is Kind.PROGRAM else term.code
            found |= {f"{term.label} {name}" if name == VERSION else name: code[name] for name in code}
        return found

    @property
    def is_readable(self) -> bool:
        """Whether the record is intact. Masking a very short secret can mangle its keys and hashes."""
        keys = self.identity.keys()
        if not keys >= {"function", "arguments"} or keys.isdisjoint(("code", "version")):
            return False
        return {term.exact for _, term in self.root.walk() if term.kind is Kind.STEP} <= set(self.inputs)

    def agrees_on_secrets(self, later: "Version") -> bool:
        """Whether `later` has the same secrets: filling the masks from it must reproduce this hash."""
        return digest(_unmasked(self.identity, later.identity)) == self.hash

    def _term(self, value: Any, key: str = "") -> Term:
        match value:
            case str():
                [safe] = scrub({key: value}).values()
                return Term(Kind.VALUE, repr(safe), repr(value))
            case list():
                return self._sequence("[]", value)
            case {"step": hash}:
                return Term(Kind.STEP, "", hash)
            case {"source": pin}:
                return Term(Kind.SOURCE, scrub(self.locations.get(pin, "a source")), pin)
            case {"tuple": items}:
                return self._sequence("()", items)
            case {"set": items}:
                return self._sequence("{}", items)
            case {"dict": pairs}:
                items = {f"[{self._key(key)}]": self._term(item, str(key)) for key, item in pairs}
                state = value.get("state", {})  # Of a subclass.
                items |= self._fields(state.get("fields", {}))
                return Term(Kind.MAPPING, value.get("type", ""), children=items, code=state.get("code", {}))
            case {"type": name, "fields": fields}:
                return Term(Kind.RECORD, name, children=self._fields(fields), code=value.get("code", {}))
            case {"step function": str(version), "name": name}:
                return Term(Kind.FUNCTION, name, code={VERSION: version})
            case {"step function": body}:
                return self._term(body)
            case {"function": name, "code": {"": where, **edits}} if not edits:  # A library's.
                return Term(Kind.VALUE, name, canonical([where, value.get("captured")]))
            case {"function": name, "code": code}:
                return Term(Kind.FUNCTION, name, children=self._captured(value), code=code)
            case {"partial": [function, args, keywords]}:
                fields = {"func": function, "args": args, "keywords": keywords}
                return Term(Kind.MAPPING, "partial", children=self._fields(fields))
            case {"method": name, "of": owner}:
                return Term(Kind.MAPPING, name, children=self._fields({"__self__": owner}))
            case {"array": [dtype, shape, content]}:
                return Term(Kind.VALUE, f"{dtype}{shape} array {content[:8]}", canonical(value))
            case {"object": name, "content": content}:
                inputs = self._sequence("[]", value.get("inputs", [])).children
                label = f"{name} {str(content)[:8]}"
                return Term(Kind.MAPPING if inputs else Kind.VALUE, label, canonical(content), inputs)
            case dict():
                shown = (f"{tag}({content})" for tag, content in scrub(value).items())
                return Term(Kind.VALUE, " ".join(shown), canonical(value))
        return Term(Kind.VALUE, repr(value), repr(value))

    def _key(self, key: Any) -> str:
        return json.dumps(scrub(key), ensure_ascii=False)

    def _fields(self, fields: dict[str, Any]) -> dict[str, Term]:
        return {f".{name}": self._term(value, name) for name, value in fields.items()}

    def _captured(self, function: dict[str, Any]) -> dict[str, Term]:
        return {f"{key} (captured)": term for key, term in self._fields(function.get("captured", {})).items()}

    def _sequence(self, brackets: str, items: list[Any]) -> Term:
        # What follows `--api-key`, or "api_key" in a pair, is as secret as a field of that name.
        names = (item if isinstance(item, str) else "" for item in items)
        keys = ["", *(name if len(items) == 2 or name[:1] == "-" else "" for name in names)]
        children = {f"[{index}]": self._term(item, keys[index]) for index, item in enumerate(items)}
        return Term(Kind.SEQUENCE, brackets, children=children)

    def _command(self, program: Term, argv: list[list[Any]]) -> dict[str, Term]:
        words = [[piece for piece in word if piece != ""] or [""] for word in argv]
        return {
            ".argv": self._sequence("[]", [word[0] if len(word) == 1 else word for word in words]),
            ".code": Term(Kind.PROGRAM, program.label, program.exact),
        }


def script_in(command: list[str]) -> str | None:
    """The name of the experiment or matrix file on a command line."""
    return next((PurePath(word).name for word in command if word.endswith((".py", ".yaml", ".yml"))), None)


def _unmasked(stored: Any, live: Any) -> Any:
    match stored, live:
        case str(), str() if MASK in stored:
            return live
        case dict(), dict():
            return {key: _unmasked(item, live.get(key)) for key, item in stored.items()}
        case list(), list() if len(stored) == len(live):
            return list(map(_unmasked, stored, live))
    return stored
