"""Builds a sweep's members into one graph, names them, and groups those that differ only in seeds."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from analysis.runs.config import format_value, sort_by_settings
from analysis.runs.filters import Condition
from analysis.runs.run import Run, flatten
from executor import UsageError
from executor.api import is_match
from executor.api.config import canonical, plain, steps_in, untyped
from executor.api.session import Graph, Member
from stepwell.sweep.names import Namer, check_key, value_at
from stepwell.sweep.spec import Point, Sweep
from stepwell_common import secrets
from stepwell_common.seeds import is_seed
from stepwell_common.text import suggest

_LOW_QUANTILE = 0.05


@dataclass(eq=False)
class Group:
    key: dict[str, Any]
    members: list[Member] = field(default_factory=list)

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={format_value(value)}" for key, value in self.key.items()) or "all members"


def required_steps(members: Iterable[Member]) -> list[str]:
    """List the steps that these members run whether or not they win."""
    hashes = (hash for member in members for hash in member.steps if hash not in member.optional)
    return list(dict.fromkeys(hashes))


class Members:
    """A sweep's members, groups and graph. A search adds to them as it goes."""

    def __init__(self, sweep: Sweep) -> None:
        self.graph = Graph()
        self.points: list[Point] = []
        self.all: list[Member] = []
        self.built: dict[str, tuple[Any, Any]] = {}  # By name, the config and what the experiment returned.
        self.duplicates: Counter[str] = Counter()  # How many more points gave this member's config.
        self.same_as: dict[str, str] = {}  # Members whose configs differ, but in nothing that is hashed.
        self.keys = sweep.keys
        self.mean_over: tuple[str, ...] = ()
        self._sweep, self._namer = sweep, Namer(sweep.template, self.keys, sweep.name, bool(sweep.search))
        for key, space in sweep.search.ranges.items() if sweep.search else ():
            low = [space.quantile(_LOW_QUANTILE)] if space.quantile else []
            self._namer.expect(key, [*low, *(untyped(choice.raw) for choice in space.choices)])
        self._winner_only = sweep.selection.winner_only if sweep.selection else ()
        self._by_config: dict[str, Member] = {}
        self._by_id: dict[str, Member] = {}
        self._groups: dict[str, Group] = {}
        self._step_names: set[str] = set()

    @property
    def unique(self) -> list[Member]:
        return list(self._by_id.values())

    @functools.cached_property
    def groups(self) -> list[Group]:
        """The groups without duplicates, in an order that does not depend on the file's."""
        found: dict[frozenset[str], Group] = {}
        for group in sort_by_settings(self._groups.values(), lambda group: group.key):
            found.setdefault(frozenset(member.id for member in group.members), group)
        return list(found.values())

    def group_of(self, point: Point) -> Group:
        return self._group(plain(self._sweep.experiment.configure(point)))

    def add(self, points: Sequence[Point], only: Sequence[str] = ()) -> None:
        self.points += points
        vars(self).pop("groups", None)
        new: dict[str, tuple[Point, Any, dict[str, Any]]] = {}
        repeats = []
        for point in points:
            settings = plain(config := self._sweep.experiment.configure(point))
            secrets.remember(settings)
            if (index := canonical(settings)) in new or index in self._by_config:
                repeats.append(index)
            else:
                new[index] = point, config, settings
        configs = [settings for *_, settings in new.values()]
        if not self.all:
            self.mean_over = self._keys_to_average(configs)
        if configs and self._sweep.selection:
            for key in self.mean_over:
                check_key(key, configs, self._sweep.selection.where)
        names = self._namer.names(configs) if configs else []
        picked = _select_only(dict(zip(names, configs, strict=True)), only)
        known, before = set(self.graph.nodes), len(self._by_id)
        for name, (index, (point, config, settings)) in zip(names, new.items(), strict=True):
            if name in picked:
                self.built[name] = config, (built := self._sweep.experiment.build(config, point))
                steps = self.graph.upstream(self.graph.add(steps_in(built)))
                self._register(index, Member(name, settings, steps, self._sweep.name, self._optional(steps)))
        self.duplicates.update(self._by_config[index].name for index in repeats if index in self._by_config)
        self._check_winner_only()
        self._name_steps(self.unique[before:], known)

    def _keys_to_average(self, configs: list[dict[str, Any]]) -> tuple[str, ...]:
        if (selection := self._sweep.selection) and selection.mean_over is not None:
            return selection.mean_over
        return tuple(key for key in self.keys if all(is_seed(key, value_at(each, key)) for each in configs))

    def _register(self, index: str, member: Member) -> None:
        self.all.append(member)
        self._by_config[index] = member
        if (original := self._by_id.setdefault(member.id, member)) is not member:
            self.same_as[member.name] = original.name
        group = self._group(member.config)
        # A duplicate must not count as a second seed.
        if original is member or original not in group.members:
            group.members.append(original)

    def _group(self, config: dict[str, Any]) -> Group:
        key = {key: value_at(config, key) for key in self.keys if key not in self.mean_over}
        if (index := canonical(key)) not in self._groups:
            self._groups[index] = Group(secrets.scrub(key))
        return self._groups[index]

    def _optional(self, steps: list[str]) -> list[str]:
        if not (patterns := [entry.text() for entry in self._winner_only]):
            return []
        optional: list[str] = []
        # An earlier stage's steps come finished, and may well have the same names.
        earlier = set(self.graph.upstream(hash for hash in steps if self.graph.nodes[hash].step.finished))
        for node in (self.graph.nodes[hash] for hash in steps if hash not in earlier):
            named = any(is_match(pattern, [node.step.name, node.function]) for pattern in patterns)
            if named or any(other in optional for other in node.inputs):
                optional.append(node.hash)
        return optional

    def _check_winner_only(self) -> None:
        names = {name for node in self.graph.nodes.values() for name in (node.step.name, node.function)}
        for entry in self._winner_only:
            if not is_match(entry.text(), names):
                raise entry.error(f"no step is called {entry.text()!r}. {suggest(entry.text(), names)}")
            if not all(required_steps([member]) for member in self.all):
                raise entry.error("this leaves no step to find the winner with. Name a later step.")

    def _name_steps(self, members: list[Member], known: set[str]) -> None:
        """Name a member's own steps `member/step`. A shared step keeps its name, unless that collides."""
        owners: dict[str, list[Member]] = defaultdict(list)
        for member in members:
            for hash in (hash for hash in member.steps if hash not in known):
                owners[hash].append(member)
        name_counts = Counter(self.graph.nodes[hash].name for hash in owners)
        for hash, users in owners.items():
            name = self.graph.nodes[hash].name
            if len(users) == 1:
                name = f"{users[0].name}/{name}"
            elif name_counts[name] > 1 or name in self._step_names:
                common = [k for k in self.keys if len({canonical(value_at(m.config, k)) for m in users}) == 1]
                name = f"{self._namer.label(users[0].config, common)}/{name}".lstrip("/")
            self.graph.rename(hash, f"{name}-{hash[:6]}" if name in self._step_names else name)
            self._step_names.add(name)


def _select_only(configs: dict[str, dict[str, Any]], only: Sequence[str]) -> set[str]:
    """Apply `--only`. Each adds members, except that conditions on different keys narrow each other."""
    named = {text for text in only if text in configs}
    runs = [Run(name, name, config=flatten(config)) for name, config in configs.items()] if only else []
    by_keys: dict[frozenset[tuple[str, str]], set[str]] = defaultdict(set)
    for text in (text for text in only if text not in named):
        conditions = [Condition.parse(part) for part in re.split(r",(?=[^,=<>!]+[=<>!])", text)]
        found = {run.name for run in runs if all(each.matches(run) for each in conditions)}
        if not found:
            keys = {key for run in runs for key in run.config} | {"run.name"}
            unknown = [suggest(each.key, keys) for each in conditions if each.key not in keys]
            raise UsageError(f"--only {text} picks no member. {(unknown or [suggest(text, configs)])[0]}")
        by_keys[frozenset((each.key, each.relation) for each in conditions)] |= found
    picked = set(configs).intersection(*by_keys.values())
    if by_keys and not picked:
        raise UsageError(f"No member meets all of --only {' and '.join(only)}. List them with --dry-run.")
    return named | picked if by_keys or not only else named
