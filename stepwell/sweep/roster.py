"""The members of a sweep: named, in one graph, and in groups that differ only in their seeds."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from analysis.filters import Condition
from analysis.run import Run, flatten
from executor.declare.arguments import plain
from executor.errors import UsageError
from executor.identity.graph import Graph
from executor.store.digests import canonical
from executor.store.launches import Member
from stepwell.sweep.names import Namer, check_key, value_at
from stepwell.sweep.spec import Cell, Sweep
from stepwell_common.seeds import is_seed
from stepwell_common.text import suggest


@dataclass(eq=False)
class Group:
    key: dict[str, Any]
    members: list[Member] = field(default_factory=list)

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={shown(value)}" for key, value in self.key.items()) or "all members"


def shown(value: Any) -> str:
    return (
        value if isinstance(value, str) else f"{value:.6g}" if isinstance(value, float) else canonical(value)
    )


def needed(members: Iterable[Member]) -> list[str]:
    """The steps that these members run whether or not they win."""
    hashes = (hash for member in members for hash in member.steps if hash not in member.optional)
    return list(dict.fromkeys(hashes))


class Roster:
    """Grows as a search proposes more cells."""

    def __init__(self, sweep: Sweep) -> None:
        self.graph = Graph()
        self.cells: list[Cell] = []
        self.members: list[Member] = []
        self.repeats: Counter[str] = Counter()  # How many more cells made the very config of this member.
        self.same_as: dict[str, str] = {}  # Members whose configs differ, but in nothing that is hashed.
        self.keys = sweep.keys
        self.mean_over: tuple[str, ...] = ()
        self._sweep, self._namer = sweep, Namer(sweep.template, self.keys, sweep.name)
        self._by_config: dict[str, Member] = {}
        self._by_id: dict[str, Member] = {}
        self._groups: dict[str, Group] = {}
        self._step_names: set[str] = set()

    @property
    def distinct(self) -> list[Member]:
        return list(self._by_id.values())

    @property
    def groups(self) -> list[Group]:
        """Without those that are another one again, and in an order that owes nothing to the file's."""
        found: dict[frozenset[str], Group] = {}
        for group in sorted(self._groups.values(), key=lambda group: _order(group.key)):
            found.setdefault(frozenset(member.id for member in group.members), group)
        return list(found.values())

    def group_of(self, cell: Cell) -> Group:
        return self._group(plain(self._sweep.experiment.configure(cell)))

    def admit(self, cells: Sequence[Cell], only: Sequence[str] = ()) -> None:
        self.cells += cells
        fresh: dict[str, tuple[Cell, Any, dict[str, Any]]] = {}
        repeats = []
        for cell in cells:
            settings = plain(config := self._sweep.experiment.configure(cell))
            if (index := canonical(settings)) in fresh or index in self._by_config:
                repeats.append(index)
            else:
                fresh[index] = cell, config, settings
        configs = [settings for *_, settings in fresh.values()]
        if not self.members:
            self.mean_over = self._keys_to_average(configs)
        if configs and self._sweep.selection:
            for key in self.mean_over:
                check_key(key, configs, self._sweep.selection.where)
        names = self._namer.names(configs) if configs else []
        picked = _picked(dict(zip(names, configs, strict=True)), only)
        known, before = set(self.graph.nodes), len(self._by_id)
        for name, (index, (cell, config, settings)) in zip(names, fresh.items(), strict=True):
            if name in picked:
                steps = self.graph.upstream(self.graph.add(self._sweep.experiment.build(config, cell)))
                self._enter(index, Member(name, settings, steps, self._sweep.name, self._optional(steps)))
        self.repeats.update(self._by_config[index].name for index in repeats if index in self._by_config)
        self._check_winner_only()
        self._name_steps(self.distinct[before:], known)

    def _keys_to_average(self, configs: list[dict[str, Any]]) -> tuple[str, ...]:
        if (selection := self._sweep.selection) and selection.mean_over is not None:
            return selection.mean_over
        return tuple(key for key in self.keys if all(is_seed(key, value_at(each, key)) for each in configs))

    def _enter(self, index: str, member: Member) -> None:
        self.members.append(member)
        self._by_config[index] = member
        if (original := self._by_id.setdefault(member.id, member)) is not member:
            self.same_as[member.name] = original.name
        group = self._group(member.config)
        # The same work must not count as a second seed that agrees perfectly.
        if original is member or original not in group.members:
            group.members.append(original)

    def _group(self, config: dict[str, Any]) -> Group:
        key = {key: value_at(config, key) for key in self.keys if key not in self.mean_over}
        return self._groups.setdefault(canonical(key), Group(key))

    def _optional(self, steps: list[str]) -> list[str]:
        patterns = (
            [entry.text() for entry in self._sweep.selection.winner_only] if self._sweep.selection else []
        )
        optional: list[str] = []
        for node in (self.graph.nodes[hash] for hash in steps) if patterns else ():
            named = any(fnmatch.filter([node.step.name, node.function], pattern) for pattern in patterns)
            if named or any(other in optional for other in node.inputs):
                optional.append(node.hash)
        return optional

    def _check_winner_only(self) -> None:
        names = {name for node in self.graph.nodes.values() for name in (node.step.name, node.function)}
        for entry in self._sweep.selection.winner_only if self._sweep.selection else ():
            if not fnmatch.filter(names, entry.text()):
                raise entry.error(f"no step is called {entry.text()!r}. {suggest(entry.text(), names)}")
            if not all(needed([member]) for member in self.members):
                raise entry.error("this leaves no step to find the winner with. Name a later step.")

    def _name_steps(self, members: list[Member], known: set[str]) -> None:
        """A step of one member is `member/step`. A shared one keeps its name, unless another has that too."""
        owners: dict[str, list[Member]] = defaultdict(list)
        for member in members:
            for hash in (hash for hash in member.steps if hash not in known):
                owners[hash].append(member)
        namesakes = Counter(self.graph.nodes[hash].name for hash in owners)
        for hash, sharers in owners.items():
            name = self.graph.nodes[hash].name
            if len(sharers) == 1:
                name = f"{sharers[0].name}/{name}"
            elif namesakes[name] > 1 or name in self._step_names:
                common = [
                    k for k in self.keys if len({canonical(value_at(m.config, k)) for m in sharers}) == 1
                ]
                name = f"{self._namer.label(sharers[0].config, common)}/{name}".lstrip("/")
            self.graph.rename(hash, f"{name}-{hash[:6]}" if name in self._step_names else name)
            self._step_names.add(name)


def _order(key: dict[str, Any]) -> list[tuple[float, str]]:
    values = (key[name] for name in sorted(key))
    return [(value if isinstance(value, int | float) else 0, canonical(value)) for value in values]


def _picked(configs: dict[str, dict[str, Any]], only: Sequence[str]) -> set[str]:
    """Each `--only` adds members, except that conditions on different keys narrow each other."""
    named = {text for text in only if text in configs}
    runs = [Run(name, name, config=flatten(config)) for name, config in configs.items()] if only else []
    kinds: dict[frozenset[tuple[str, str]], set[str]] = defaultdict(set)
    for text in (text for text in only if text not in named):
        conditions = [Condition.parse(part) for part in re.split(r",(?=[^,=<>!]+[=<>!])", text)]
        found = {run.name for run in runs if all(each.holds(run) for each in conditions)}
        if not found:
            keys = {key for run in runs for key in run.config} | {"run.name"}
            unknown = [suggest(each.key, keys) for each in conditions if each.key not in keys]
            raise UsageError(f"--only {text} picks no member. {(unknown or [suggest(text, configs)])[0]}")
        kinds[frozenset((each.key, each.relation) for each in conditions)] |= found
    picked = set(configs).intersection(*kinds.values())
    if kinds and not picked:
        raise UsageError(f"No member meets all of --only {' and '.join(only)}. List them with --dry-run.")
    return named | picked if kinds or not only else named
