"""Reading a partition's nodes and GPUs from `sinfo`."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from executor.hardware.accelerators import kind_of
from executor.hardware.chips import CHIPS
from executor.hardware.machine import gpu_kind
from executor.schedule.fleet import HostSpec

FORMAT = "Partition:|,NodeList:|,StateCompact:|,CPUsState:|,Memory:|,Gres:|,GresUsed:|,Features:"
_GPUS = re.compile(r"(?:^|,)gpu:(?:(\(null\)|[^:,(]+):)?(\d+)(?=[(,]|$)")
_MIG_PROFILE = re.compile(r"\dg\.\d+gb")
_USABLE = re.compile(r"(idle|mix|alloc|comp|plnd|resv)[~#+%-]?")


@dataclass(frozen=True)
class Node:
    """A node, or its share for one kind of GPU. `type` and `feature` are how to ask for that kind."""

    host: HostSpec
    type: str = ""
    feature: str = ""


def parse_nodes(output: str, default_only: bool, named: Collection[str]) -> list[Node]:
    """`named` are the region's `accelerators`. A single one says what GPUs are that Slurm does not name."""
    rows = [[field.strip() for field in line.split("|", 7)] for line in output.splitlines() if "|" in line]
    by_name = {name: rest for partition, name, *rest in rows if partition.endswith("*") or not default_only}
    nodes = []
    for state, cpus, mebibytes, gres, gres_used, features in by_name.values():
        used_cpus, *_, total_cpus = map(int, cpus.split("/"))
        size, is_alive = (total_cpus, int(mebibytes.rstrip("+")) * 2**20), bool(_USABLE.fullmatch(state))
        used = _gpu_counts(gres_used)
        for type, count in (gpus := _gpu_counts(gres)).items():
            kind, feature = _identify(type, features.split(","), named)
            nodes.append(
                Node(HostSpec(*size, kind, count, is_alive, used_cpus, used.get(type, 0)), type, feature)
            )
        if not gpus:
            nodes.append(Node(HostSpec(*size, alive=is_alive, used_cpus=used_cpus)))
    return nodes


def _gpu_counts(gres: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for type, count in _GPUS.findall(gres):
        type = type.removeprefix("(null)")
        counts[type] = counts.get(type, 0) + int(count)
    return counts


def _identify(type: str, features: list[str], named: Collection[str]) -> tuple[str, str]:
    if type:
        return type.upper() if _MIG_PROFILE.search(type) else _kind(type, named), ""
    if feature := next((each for each in features if gpu_kind(each) in CHIPS), None):
        return _kind(feature, named), feature
    return kind_of(*named) if len(named) == 1 else "GPU", ""


def _kind(name: str, named: Collection[str]) -> str:
    """An A100 is of a size that the region lists, if its name says so or if that is the only A100 listed."""
    if (kind := gpu_kind(name)) != "A100":
        return kind
    listed = [each for each in map(kind_of, named) if each.startswith(kind)]
    if size := re.search(r"(?<!\d)[48]0(?!\d)", name):
        return next((each for each in listed if each.startswith(f"{kind}-{size[0]}")), kind)
    return listed[0] if len(listed) == 1 else kind
