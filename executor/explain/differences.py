"""Describes how a step differs from an earlier version, and traces upstream changes to their root.

Anything not known to be a code change counts as an argument change, which `keep` refuses.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest

from executor.explain.definitions import Definitions
from executor.explain.versions import VERSION, Kind, Term, Version
from stepwell_common.secrets import MASK

_MAX_SHOWN = 4
_MAX_CAUSES = 20  # Caps inherited changes, so that a long chain takes linear time.
_MAX_WIDTH = 60
_VALUE = "value of "  # The label prefix of a global that is hashed by value.
_CONTENT = "content of "  # That of its objects and paths, and of a computed default or class attribute.
_EDIT = "edit to "  # That of a definition in posttrain which the user has edited.
_LABEL_NAMES = {
    "whole module": "a module used as a whole",
    "statement run on import": "a top-level statement",
    "<lambda>": "a lambda",
}


@dataclass(frozen=True)
class Change:
    text: str
    is_code: bool = False


_SECRET = Change("a value that is kept secret differs")


@dataclass(frozen=True)
class Difference:
    earlier: Version
    later: Version
    own: list[Change]
    inputs: list[tuple[str, str]]  # The earlier and the present hash of each input that differs.
    inherited: dict[Change, str]  # The upstream step that each change comes from.

    @property
    def changes(self) -> list[Change]:
        return [*self.own, *self.inherited]

    @property
    def is_code_only(self) -> bool:
        return all(change.is_code for change in self.changes)

    @property
    def reason(self) -> str:
        return self.describe(self._informative)

    @property
    def details(self) -> list[str]:
        return [self.describe([change]) for change in self._informative]

    @property
    def _informative(self) -> list[Change]:
        return [change for change in self.changes if change != _SECRET] or self.changes

    def describe(self, changes: list[Change]) -> str:
        by_step = defaultdict(list)
        for change in changes[:_MAX_SHOWN]:
            by_step[self.inherited.get(change)].append(change.text)
        parts = [f"upstream {name}: " * bool(name) + "; ".join(texts) for name, texts in by_step.items()]
        more = len(changes) - _MAX_SHOWN
        return "; ".join(parts) + f"; and {more:,} more" * (more > 0)


class Comparer:
    """Compares versions, each pair once."""

    def __init__(
        self, version: Callable[[str], Version | None], present: Container[str], definitions: Definitions
    ) -> None:
        self.version, self.present, self.definitions = version, present, definitions
        self._known: dict[tuple[str, str], Difference] = {}

    def __call__(self, earlier: str, later: str) -> Difference:
        stack = [(earlier, later)]
        diffs: dict[tuple[str, str], _Diff] = {}
        while stack:
            if (pair := stack[-1]) in self._known:
                stack.pop()
            elif pair in diffs:
                self._known[pair] = self._with_causes(diffs.pop(pair))
            else:
                old, new = map(self.version, pair)
                assert old and new
                diffs[pair] = _Diff(self, old, new)
                stack += diffs[pair].inputs
        return self._known[earlier, later]

    def are_same_step(self, old: Version, new: Version) -> bool:
        """Whether these can be versions of one step, and not two similar functions or programs."""
        if old.function != new.function:
            same_place = old.script == new.script or old.name == new.name
            return same_place and self.definitions.is_step_gone(old)
        if self.definitions.is_name_clash(old.root, new.root, is_argument=False):
            return False
        return old.name == new.name or _program(old) == _program(new)

    def _with_causes(self, diff: "_Diff") -> Difference:
        inherited: dict[Change, str] = {}
        for pair in diff.inputs:
            upstream, step = self._known[pair], self.version(pair[1])
            assert step
            for change in (change for change in upstream.changes if change not in diff.changes):
                inherited.setdefault(change, upstream.inherited.get(change, step.name))
        top = sorted(inherited, key=lambda change: change.is_code)[:_MAX_CAUSES]
        own = sorted(diff.changes, key=lambda change: change.is_code)
        if not own and not inherited:
            own = [Change("something that its record does not show differs")]
        causes = {change: inherited[change] for change in top}
        return Difference(diff.old, diff.new, own, list(diff.inputs), causes)


def _program(version: Version) -> str | None:
    term = version.root.children.get(".code")
    return term.label if term and term.kind is Kind.PROGRAM else None


class _Diff:
    """The changes between the identities of two versions."""

    def __init__(self, comparer: Comparer, old: Version, new: Version) -> None:
        self.old, self.new, self._comparer = old, new, comparer
        self.inputs: dict[tuple[str, str], None] = {}
        self._is_masked = False
        self.changes = dict.fromkeys(self._compare("", old.root, new.root))
        if self._is_masked and not old.agrees_on_secrets(new):
            self.changes[_SECRET] = None

    def _compare(self, path: str, old: Term, new: Term) -> Iterator[Change]:
        if old.kind is not new.kind:
            yield self._replaced(path, old, new)
        elif old.kind is Kind.VALUE:
            yield from self._values(path, old, new)
        elif old.kind in (Kind.SOURCE, Kind.PROGRAM, Kind.STEP):
            yield from self._artifacts(path, old, new) if old.exact != new.exact else ()
        elif self._is_replaced(path, old, new):
            yield self._replaced(path, old, new)
        else:
            yield from self._children(path, old, new)
            yield from self._computed(old, new)
            yield from (Change(text, is_code=True) for text in self._code(old, new))

    def _is_replaced(self, path: str, old: Term, new: Term) -> bool:
        if old.label != new.label:
            may_be_renamed, definitions = old.kind in (Kind.RECORD, Kind.FUNCTION), self._comparer.definitions
            return bool(path) and not (may_be_renamed and definitions.is_gone(old.kind, old.label))
        if old.kind is Kind.FUNCTION:
            return bool(path) and self._comparer.definitions.is_name_clash(old, new, is_argument=True)
        if _enum_member(old) and _enum_member(new):
            return _enum_member(old) != _enum_member(new)
        return old.kind is Kind.SEQUENCE and len(old.children) != len(new.children)

    def _values(self, path: str, old: Term, new: Term) -> Iterator[Change]:
        masked = [MASK in term.label for term in (old, new)]
        self._is_masked |= MASK in old.exact
        if old.exact == new.exact:
            return
        if not any(masked) or (all(masked) and old.label != new.label):
            yield self._replaced(path, old, new)
        elif MASK not in old.exact:
            yield _SECRET

    def _artifacts(self, path: str, old: Term, new: Term) -> Iterator[Change]:
        comparer = self._comparer
        if old.kind is Kind.STEP:
            before, after = comparer.version(old.exact), comparer.version(new.exact)
            if (
                before
                and after
                and before.hash not in comparer.present
                and comparer.are_same_step(before, after)
            ):
                self.inputs[before.hash, after.hash] = None
            else:
                yield self._replaced(path, old, new)
        elif old.label != new.label:
            yield self._replaced(path, old, new)
        elif old.kind is Kind.PROGRAM:
            yield Change(f"the files of the program {new.label} were edited", is_code=True)
        else:
            yield Change(f"the content of {new.label} changed")

    def _children(self, path: str, old: Term, new: Term) -> Iterator[Change]:
        for key, child in new.children.items():
            if key in old.children:
                yield from self._compare(path + key, old.children[key], child)
            else:
                yield Change(f"{(path + key)[1:]}: added, as {_truncate(self._shown(child))}")
        for key in (key for key in old.children if key not in new.children):
            yield Change(f"{(path + key)[1:]}: removed, was {_truncate(self._shown(old.children[key]))}")
        same_keys = old.kind is Kind.MAPPING and old.children.keys() == new.children.keys()
        if same_keys and list(old.children) != list(new.children):
            yield Change(f"{path[1:]}: its order changed")

    def _computed(self, old: Term, new: Term) -> Iterator[Change]:
        """Report globals whose value changed with no edit, as when read from a file or a flag."""
        edited = _differing(old.code, new.code)
        for label in edited:
            if label.startswith((_VALUE, _CONTENT)) and _owner(label) not in edited:
                yield Change(_edited(label))

    def _code(self, old: Term, new: Term) -> Iterator[str]:
        before, after = dict(old.code), dict(new.code)
        if old.label != new.label:
            yield f"renamed or replaced: {old.label} → {new.label}"
            for definitions, name in ((before, old.label), (after, new.label)):
                definitions.pop(name, None)
                definitions.pop(f"{name}'s methods", None)
        edits = {name for name in (*before, *after) if name.startswith(_EDIT)}
        for name in sorted(edits):
            if before.pop(name, None) != (now := after.pop(name, None)):
                verb = "was edited" if now else "is no longer edited"
                yield f"posttrain's {_plain(name.removeprefix(_EDIT))} {verb}"
        if VERSION in before or VERSION in after:
            if before.get(VERSION) != after.get(VERSION):
                yield f"version of {new.label}: {before.get(VERSION)!r} → {after.get(VERSION)!r}"
            return
        edited = _differing(before, after)
        removed, added = _only_in(before, after), _only_in(after, before)
        if len(removed) == len(added) == 1:
            yield f"renamed or replaced: {removed.pop()} → {added.pop()}"
        yield from (_edited(name) for name in edited if not name.startswith((_VALUE, _CONTENT)))
        yield from (f"{name} is now used" for name in added)
        yield from (f"{name} is no longer used" for name in removed)
        if old.label == new.label and not edited and before.keys() != after.keys():
            yield from (_edited(name) for name in before.keys() ^ after.keys() if name.startswith(_VALUE))
            newly_hashed = (name for name in after if name.startswith(_CONTENT) and name not in before)
            yield from (f"the {_plain(name)} is now hashed" for name in newly_hashed)
            dropped = (name for name in before if name.startswith(_CONTENT) and name not in after)
            yield from map(_edited, dropped)

    def _replaced(self, path: str, old: Term, new: Term) -> Change:
        before, after = self._shown(old), self._shown(new)
        if max(len(before), len(after)) > _MAX_WIDTH:
            if old.kind is new.kind is Kind.SEQUENCE and len(old.children) != len(new.children):
                return Change(f"{path[1:]}: {len(old.children):,} → {len(new.children):,} items")
            if (start := _common_prefix_length(before, after) - _MAX_WIDTH // 3) > 0:
                before, after = f"…{before[start:]}", f"…{after[start:]}"
        text = (
            f"{_truncate(before)} → {_truncate(after)}" if before != after else f"another {_truncate(after)}"
        )
        return Change(f"{path[1:]}: {text}")

    def _shown(self, term: Term) -> str:
        if term.kind is Kind.STEP:
            step = self._comparer.version(term.exact)
            return f"{step.name if step else 'a step'} ({term.exact[:12]})"
        if member := _enum_member(term):
            return f"{term.label}.{member}"
        items = {key: self._shown(child) for key, child in islice(term.children.items(), _MAX_WIDTH)}
        if term.kind is Kind.SEQUENCE:
            return term.label[0] + ", ".join(items.values()) + term.label[1]
        if term.kind not in (Kind.MAPPING, Kind.RECORD):
            return term.label
        inside = ", ".join(
            f"{k[1:]}={text}" if k[0] == "." else f"{k[1:-1]}: {text}" for k, text in items.items()
        )
        return f"{term.label}({inside})" if term.label else f"{{{inside}}}"


def _enum_member(term: Term) -> str | None:
    """The member's name, if `term` is an enum value."""
    is_enum = term.kind is Kind.RECORD and list(term.children) == [".name", ".value"]
    return term.children[".name"].label.strip("'") if is_enum else None


def _differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in after if before.get(name, MASK) not in (MASK, after[name])]


def _only_in(these: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
    return [_plain(name) for name in these if name not in others and not name.startswith((_VALUE, _CONTENT))]


def _owner(label: str) -> str:
    """The label of the definition that a value's label belongs to."""
    return re.split(r"[.']", label.removeprefix(_VALUE).removeprefix(_CONTENT))[0]


def _plain(label: str) -> str:
    name = re.sub(r" #\d+$", "", label)
    return _LABEL_NAMES.get(name, name)


def _edited(label: str) -> str:
    name = _plain(label)
    if name.startswith((_VALUE, _CONTENT)):
        return f"the {name.replace(_CONTENT, _VALUE, 1)} changed"
    is_plural = name.endswith(" methods") or name.startswith("annotations of ")
    return f"{name} {'were' if is_plural else 'was'} edited"


def _common_prefix_length(one: str, other: str) -> int:
    return next((place for place, pair in enumerate(zip_longest(one, other)) if pair[0] != pair[1]), 0)


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_WIDTH else f"{text[: _MAX_WIDTH - 1]}…"
