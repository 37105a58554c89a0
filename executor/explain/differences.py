"""What sets a step apart from an earlier version of it, down to the upstream step at the root.

Whatever is not known to be a change of code counts as a change of argument, which `keep` refuses.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest

from executor.explain.definitions import Definitions
from executor.explain.versions import VERSION, Kind, Part, Version
from stepwell_common.secrets import MASK

_MOST_SAID = 4
_MOST_CAUSES = 20  # That a step inherits, so that a long chain stays linear.
_LONGEST_VALUE = 60
_VALUE = "value of "  # Begins the label of a variable that counts by its value.
_UNNAMED = {
    "whole module": "the module that it uses whole",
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
    inherited: dict[Change, str]  # The name of the upstream step where each change lies.

    @property
    def changes(self) -> list[Change]:
        return [*self.own, *self.inherited]

    @property
    def is_code_only(self) -> bool:
        return all(change.is_code for change in self.changes)

    @property
    def reason(self) -> str:
        return self.describe(self._telling)

    @property
    def details(self) -> list[str]:
        return [self.describe([change]) for change in self._telling]

    @property
    def _telling(self) -> list[Change]:
        return [change for change in self.changes if change != _SECRET] or self.changes

    def describe(self, changes: list[Change]) -> str:
        by_step = defaultdict(list)
        for change in changes[:_MOST_SAID]:
            by_step[self.inherited.get(change)].append(change.text)
        parts = [f"upstream {name}: " * bool(name) + "; ".join(texts) for name, texts in by_step.items()]
        more = len(changes) - _MOST_SAID
        return "; ".join(parts) + f"; and {more:,} more" * (more > 0)


class Comparer:
    """Compares versions, each pair once."""

    def __init__(
        self,
        version: Callable[[str], Version | None],
        present: Container[str],
        definitions: Definitions,
    ) -> None:
        self.version, self.present, self.definitions = version, present, definitions
        self._known: dict[tuple[str, str], Difference] = {}

    def __call__(self, earlier: str, later: str) -> Difference:
        stack = [(earlier, later)]
        walks: dict[tuple[str, str], _Walk] = {}
        while stack:
            if (pair := stack[-1]) in self._known:
                stack.pop()
            elif pair in walks:
                self._known[pair] = self._with_causes(walks.pop(pair))
            else:
                old, new = map(self.version, pair)
                assert old and new
                walks[pair] = _Walk(self, old, new)
                stack += walks[pair].inputs
        return self._known[earlier, later]

    def are_akin(self, old: Version, new: Version) -> bool:
        """Whether the two can be one step: not two functions, or two programs, that happen to be alike."""
        if old.function != new.function:
            same_place = old.script == new.script or old.name == new.name
            return same_place and self.definitions.is_step_gone(old)
        if self.definitions.is_a_namesake(old.root, new.root, is_an_argument=False):
            return False
        return old.name == new.name or _program(old) == _program(new)

    def _with_causes(self, walk: "_Walk") -> Difference:
        inherited: dict[Change, str] = {}
        for pair in walk.inputs:
            upstream, step = self._known[pair], self.version(pair[1])
            assert step
            for change in (change for change in upstream.changes if change not in walk.changes):
                inherited.setdefault(change, upstream.inherited.get(change, step.name))
        gravest = sorted(inherited, key=lambda change: change.is_code)[:_MOST_CAUSES]
        own = sorted(walk.changes, key=lambda change: change.is_code)
        if not own and not inherited:
            own = [Change("something that its record does not show differs")]
        return Difference(
            walk.old, walk.new, own, list(walk.inputs), {each: inherited[each] for each in gravest}
        )


def _program(version: Version) -> str | None:
    part = version.root.children.get(".code")
    return part.label if part and part.kind is Kind.PROGRAM else None


class _Walk:
    """Two identities side by side."""

    def __init__(self, comparer: Comparer, old: Version, new: Version) -> None:
        self.old, self.new, self._comparer = old, new, comparer
        self.inputs: dict[tuple[str, str], None] = {}
        self._is_masked = False
        self.changes = dict.fromkeys(self._compare("", old.root, new.root))
        if self._is_masked and not old.agrees_on_secrets(new):
            self.changes[_SECRET] = None

    def _compare(self, path: str, old: Part, new: Part) -> Iterator[Change]:
        if old.kind is not new.kind:
            yield self._replaced(path, old, new)
        elif old.kind is Kind.VALUE:
            yield from self._values(path, old, new)
        elif old.kind in (Kind.SOURCE, Kind.PROGRAM, Kind.STEP):
            yield from self._artifacts(path, old, new) if old.exact != new.exact else ()
        elif self._is_another_thing(path, old, new):
            yield self._replaced(path, old, new)
        else:
            yield from self._children(path, old, new)
            yield from self._computed(old, new)
            yield from (Change(text, is_code=True) for text in self._code(old, new))

    def _is_another_thing(self, path: str, old: Part, new: Part) -> bool:
        if old.label != new.label:
            may_be_renamed = old.kind in (Kind.RECORD, Kind.FUNCTION)
            return bool(path) and not (
                may_be_renamed and self._comparer.definitions.is_gone(old.kind, old.label)
            )
        if old.kind is Kind.FUNCTION:
            return bool(path) and self._comparer.definitions.is_a_namesake(old, new, is_an_argument=True)
        if _member(old) and _member(new):
            return _member(old) != _member(new)
        return old.kind is Kind.SEQUENCE and len(old.children) != len(new.children)

    def _values(self, path: str, old: Part, new: Part) -> Iterator[Change]:
        masked = [MASK in part.label for part in (old, new)]
        self._is_masked |= MASK in old.exact
        if old.exact == new.exact:
            return
        if not any(masked) or (all(masked) and old.label != new.label):
            yield self._replaced(path, old, new)
        elif MASK not in old.exact:
            yield _SECRET

    def _artifacts(self, path: str, old: Part, new: Part) -> Iterator[Change]:
        comparer = self._comparer
        if old.kind is Kind.STEP:
            before, after = comparer.version(old.exact), comparer.version(new.exact)
            if before and after and before.hash not in comparer.present and comparer.are_akin(before, after):
                self.inputs[before.hash, after.hash] = None
            else:
                yield self._replaced(path, old, new)
        elif old.label != new.label:
            yield self._replaced(path, old, new)
        elif old.kind is Kind.PROGRAM:
            yield Change(f"the files of the program {new.label} were edited", is_code=True)
        else:
            yield Change(f"the content of {new.label} changed")

    def _children(self, path: str, old: Part, new: Part) -> Iterator[Change]:
        for key, child in new.children.items():
            if key in old.children:
                yield from self._compare(path + key, old.children[key], child)
            else:
                yield Change(f"{(path + key)[1:]}: added, as {_cut(self._shown(child))}")
        for key in (key for key in old.children if key not in new.children):
            yield Change(f"{(path + key)[1:]}: removed, was {_cut(self._shown(old.children[key]))}")
        same_keys = old.kind is Kind.MAPPING and old.children.keys() == new.children.keys()
        if same_keys and list(old.children) != list(new.children):
            yield Change(f"{path[1:]}: its order changed")

    def _computed(self, old: Part, new: Part) -> Iterator[Change]:
        """A variable that changed with no edit to its statement was fed by a file, a flag or the like."""
        edited = _differing(old.code, new.code)
        for label in edited:
            if label.startswith(_VALUE) and label.removeprefix(_VALUE) not in edited:
                yield Change(_edited(label))

    def _code(self, old: Part, new: Part) -> Iterator[str]:
        before, after = dict(old.code), dict(new.code)
        if old.label != new.label:
            yield f"renamed or replaced: {old.label} → {new.label}"
            for definitions, name in ((before, old.label), (after, new.label)):
                definitions.pop(name, None)
                definitions.pop(f"{name}'s methods", None)
        if VERSION in before or VERSION in after:
            if before.get(VERSION) != after.get(VERSION):
                yield f"version of {new.label}: {before.get(VERSION)!r} → {after.get(VERSION)!r}"
            return
        edited = _differing(before, after)
        removed, added = _only_in(before, after), _only_in(after, before)
        if len(removed) == len(added) == 1:
            yield f"renamed or replaced: {removed.pop()} → {added.pop()}"
        yield from (_edited(name) for name in edited if not name.startswith(_VALUE))
        yield from (f"{name} is now used" for name in added)
        yield from (f"{name} is no longer used" for name in removed)
        if old.label == new.label and not edited and before.keys() != after.keys():
            yield from (_edited(name) for name in before.keys() ^ after.keys() if name.startswith(_VALUE))

    def _replaced(self, path: str, old: Part, new: Part) -> Change:
        before, after = self._shown(old), self._shown(new)
        if max(len(before), len(after)) > _LONGEST_VALUE:
            if old.kind is new.kind is Kind.SEQUENCE and len(old.children) != len(new.children):
                return Change(f"{path[1:]}: {len(old.children):,} → {len(new.children):,} items")
            if (start := _shared_start(before, after) - _LONGEST_VALUE // 3) > 0:
                before, after = f"…{before[start:]}", f"…{after[start:]}"
        return Change(
            f"{path[1:]}: "
            + (f"{_cut(before)} → {_cut(after)}" if before != after else f"another {_cut(after)}")
        )

    def _shown(self, part: Part) -> str:
        if part.kind is Kind.STEP:
            step = self._comparer.version(part.exact)
            return f"{step.name if step else 'a step'} ({part.exact[:12]})"
        if member := _member(part):
            return f"{part.label}.{member}"
        items = {key: self._shown(child) for key, child in islice(part.children.items(), _LONGEST_VALUE)}
        if part.kind is Kind.SEQUENCE:
            return part.label[0] + ", ".join(items.values()) + part.label[1]
        if part.kind not in (Kind.MAPPING, Kind.RECORD):
            return part.label
        inside = ", ".join(
            f"{k[1:]}={text}" if k[0] == "." else f"{k[1:-1]}: {text}" for k, text in items.items()
        )
        return f"{part.label}({inside})" if part.label else f"{{{inside}}}"


def _member(part: Part) -> str | None:
    """The name of an enum's member."""
    is_enum = part.kind is Kind.RECORD and list(part.children) == [".name", ".value"]
    return part.children[".name"].label.strip("'") if is_enum else None


def _differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in after if before.get(name, MASK) not in (MASK, after[name])]


def _only_in(these: Mapping[str, str], others: Mapping[str, str]) -> list[str]:
    return [_plain(name) for name in these if name not in others and not name.startswith(_VALUE)]


def _plain(label: str) -> str:
    name = re.sub(r" #\d+$", "", label)
    return _UNNAMED.get(name, name)


def _edited(label: str) -> str:
    name = _plain(label)
    if name.startswith(_VALUE):
        return f"the {name} changed"
    return f"{name} {'were' if name.endswith(' methods') else 'was'} edited"


def _shared_start(one: str, other: str) -> int:
    return next((place for place, pair in enumerate(zip_longest(one, other)) if pair[0] != pair[1]), 0)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…"
