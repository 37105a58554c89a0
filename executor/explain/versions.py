"""A step's identity as a tree of parts, whether it comes from the graph or from a claim."""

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

VERSION = "version="  # Stands among the definitions of a function that declares one.


class Kind(Enum):
    VALUE = auto()
    SOURCE = auto()
    PROGRAM = auto()  # The files of an outside program: a source, but code.
    STEP = auto()
    SEQUENCE = auto()
    MAPPING = auto()
    RECORD = auto()
    FUNCTION = auto()


@dataclass(frozen=True, slots=True)
class Part:
    kind: Kind
    label: str  # A value as it may be printed, a location, a pair of brackets, or a definition's name.
    exact: str = ""  # A value as it was given, a source's pin, or a step's hash. Never printed.
    children: Mapping[str, "Part"] = field(default_factory=dict)  # By what each adds to a path.
    code: Mapping[str, str] = field(default_factory=dict)  # A digest for each definition that it reaches.

    def walk(self, path: str = "") -> Iterator[tuple[str, "Part"]]:
        yield path, self
        for key, child in self.children.items():
            yield from child.walk(path + key)


@dataclass(frozen=True, eq=False)
class Version:
    hash: str
    name: str
    identity: dict[str, Any]
    inputs: tuple[str, ...]
    locations: dict[str, str]  # Of each source, by its pin.
    script: str | None
    secrets: list[str]

    @classmethod
    def of_node(cls, node: Node, script: str | None, secrets: list[str]) -> Self:
        locations = {source.pinned: source.location for source in node.sources}
        return cls(node.hash, node.name, node.identity, node.inputs, locations, script, secrets)

    @classmethod
    def of_claim(cls, claim: Claim, secrets: list[str]) -> Self:
        locations = {pin: location for location, pin in claim.provenance.get("sources", {}).items()}
        script = script_in(claim.provenance.get("command", []))
        return cls(claim.hash, claim.name, claim.identity, tuple(claim.inputs), locations, script, secrets)

    @property
    def function(self) -> str:
        return self.identity["function"]

    @cached_property
    def root(self) -> Part:
        identity = self.identity
        children = self._fields(identity["arguments"]) | self._captured(identity)
        if self.function == "command" and children.keys() >= {".argv", ".code"}:
            children |= self._command(children[".code"], identity["arguments"]["argv"])
        code = {VERSION: identity["version"]} if "version" in identity else identity["code"]
        return Part(Kind.FUNCTION, self.function, children=children, code=code)

    @cached_property
    def definitions(self) -> dict[str, str]:
        """A digest for each piece of its code, its arguments' included."""
        found: dict[str, str] = {}
        for _, part in self.root.walk():
            code = {part.label: part.exact} if part.kind is Kind.PROGRAM else part.code
            found |= {f"{part.label} {name}" if name == VERSION else name: code[name] for name in code}
        return found

    @property
    def is_legible(self) -> bool:
        """Masking a very short secret can mangle the keys and hashes of a record."""
        keys = self.identity.keys()
        if not keys >= {"function", "arguments"} or keys.isdisjoint(("code", "version")):
            return False
        return {part.exact for _, part in self.root.walk() if part.kind is Kind.STEP} <= set(self.inputs)

    def agrees_on_secrets(self, later: "Version") -> bool:
        """Whether what this record masks is what `later` has in its place: only then does the hash fit."""
        return digest(_unmasked(self.identity, later.identity)) == self.hash

    def _part(self, value: Any, key: str = "") -> Part:
        match value:
            case str():
                [safe] = scrub({key: value}, self.secrets).values()
                return Part(Kind.VALUE, repr(safe), repr(value))
            case list():
                return self._sequence("[]", value)
            case {"step": hash}:
                return Part(Kind.STEP, "", hash)
            case {"source": pin}:
                return Part(Kind.SOURCE, scrub(self.locations.get(pin, "a source"), self.secrets), pin)
            case {"tuple": items}:
                return self._sequence("()", items)
            case {"set": items}:
                return self._sequence("{}", items)
            case {"dict": pairs}:
                items = {f"[{self._key(key)}]": self._part(item, str(key)) for key, item in pairs}
                return Part(Kind.MAPPING, value.get("type", ""), children=items)
            case {"type": name, "fields": fields}:
                return Part(Kind.RECORD, name, children=self._fields(fields), code=value.get("code", {}))
            case {"step function": str(version), "name": name}:
                return Part(Kind.FUNCTION, name, code={VERSION: version})
            case {"step function": body}:
                return self._part(body)
            case {"function": name, "code": {"": where}}:  # A library's, which no edit can change.
                return Part(Kind.VALUE, name, canonical([where, value.get("captured")]))
            case {"function": name, "code": code}:
                return Part(Kind.FUNCTION, name, children=self._captured(value), code=code)
            case {"partial": [function, args, keywords]}:
                fields = {"func": function, "args": args, "keywords": keywords}
                return Part(Kind.MAPPING, "partial", children=self._fields(fields))
            case {"method": name, "of": owner}:
                return Part(Kind.MAPPING, name, children=self._fields({"__self__": owner}))
            case dict():
                shown = (f"{tag}({content})" for tag, content in scrub(value, self.secrets).items())
                return Part(Kind.VALUE, " ".join(shown), canonical(value))
        return Part(Kind.VALUE, repr(value), repr(value))

    def _key(self, key: Any) -> str:
        return json.dumps(scrub(key, self.secrets), ensure_ascii=False)

    def _fields(self, fields: dict[str, Any]) -> dict[str, Part]:
        return {f".{name}": self._part(value, name) for name, value in fields.items()}

    def _captured(self, function: dict[str, Any]) -> dict[str, Part]:
        return {f"{key} (captured)": part for key, part in self._fields(function.get("captured", {})).items()}

    def _sequence(self, brackets: str, items: list[Any]) -> Part:
        # What follows `--api-key`, or "api_key" in a pair, is as secret as a field of that name.
        names = (item if isinstance(item, str) else "" for item in items)
        keys = ["", *(name if len(items) == 2 or name[:1] == "-" else "" for name in names)]
        children = {f"[{index}]": self._part(item, keys[index]) for index, item in enumerate(items)}
        return Part(Kind.SEQUENCE, brackets, children=children)

    def _command(self, program: Part, argv: list[list[Any]]) -> dict[str, Part]:
        words = [[piece for piece in word if piece != ""] or [""] for word in argv]
        return {
            ".argv": self._sequence("[]", [word[0] if len(word) == 1 else word for word in words]),
            ".code": Part(Kind.PROGRAM, program.label, program.exact),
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
