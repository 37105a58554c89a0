"""Gives each group a colour of its own, which shows on a light and on a dark ground."""

import colorsys

from analysis.report.swept import is_number, swept_keys
from analysis.runs.config import sort_by_settings
from analysis.study.groups import Group, Study

type Colours = dict[Group, str]

PALETTE = [
    *("#3b76f0", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2"),
    *("#dc2626", "#65a30d", "#8b5cf6", "#8c8580", "#ec6aa8", "#a0622d"),
]
RAMP = ["#6d5ce8", "#0284c7", "#0d9488", "#65a30d", "#eab308", "#ea580c", "#d61f4d"]
GROUPS_SHOWN = len(PALETTE)  # At first, and in a figure.
_GOLDEN_RATIO = 0.618034


def colours(study: Study) -> Colours:
    """Assign colours, in legend order. A single swept number gets a ramp, so that its trend shows."""
    groups, keys = study.groups, swept_keys(study)
    if len(groups) > len(PALETTE):  # The palette goes to the best, which are drawn first.
        return {group: _colour(index) for index, group in enumerate(groups)}
    if len(groups) > 3 and len(keys) == 1 and all(is_number(group.settings.get(keys[0])) for group in groups):
        ordered = sorted(groups, key=lambda group: group.settings[keys[0]])
        return {group: _on_ramp(index / (len(ordered) - 1)) for index, group in enumerate(ordered)}
    # Not by rank, so that a group keeps its colour while a sweep goes on.
    return dict(zip(sort_by_settings(groups, lambda group: group.key), PALETTE, strict=False))


def _on_ramp(share: float) -> str:
    index = min(int(position := share * (len(RAMP) - 1)), len(RAMP) - 2)
    ends = zip(*(bytes.fromhex(colour[1:]) for colour in RAMP[index : index + 2]), strict=True)
    return _hex(tuple((low + (high - low) * (position - index)) / 255 for low, high in ends))


def _colour(index: int) -> str:
    if index < len(PALETTE):
        return PALETTE[index]
    return _hex(colorsys.hls_to_rgb(index * _GOLDEN_RATIO % 1, (0.66, 0.4, 0.53)[index % 3], 0.5))


def _hex(rgb: tuple[float, ...]) -> str:
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)
