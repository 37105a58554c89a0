"""Shows how far a sweep has got: each member's state, progress and cost."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from analysis.report.markup import Html, card, table, tag
from stepwell_common.text import count

_TONES = {"finished": "good", "running": "fair", "failed": "bad", "crashed": "bad"}
_ORDER = {"running": 0, "failed": 1, "paused": 2, "waiting": 3}


@dataclass(frozen=True)
class MemberProgress:
    name: str
    state: str
    fraction: float | None = None
    detail: str = ""
    cost: str = "unknown"


@dataclass(frozen=True)
class Progress:
    members: Sequence[MemberProgress] = ()
    cost: str = "unknown"

    @property
    def goes_on(self) -> bool:
        return any(member.state in ("running", "waiting", "paused") for member in self.members)


def progress_line(progress: Progress) -> Html:
    states = Counter(member.state for member in progress.members)
    badges = (_badge(state, f"{number} {state}") for state, number in states.most_common())
    caveat = tag("span.faint", "The verdict covers finished runs only, and may change.")
    return tag(
        "p.progress",
        tag("b", count(len(progress.members), "member")),
        *badges,
        tag("span", f"Cost so far: {progress.cost}"),
        caveat if progress.goes_on else None,
    )


def members_card(progress: Progress) -> Html | None:
    rows = [
        tag(
            "tr",
            tag("td.name", member.name),
            tag("td", _badge(member.state, member.state)),
            tag(
                "td",
                None
                if member.fraction is None
                else tag("progress", value=f"{member.fraction:.3f}", aria_label=member.name),
                tag("span.faint", member.detail),
            ),
            tag("td.number", member.cost),
        )
        for member in sorted(progress.members, key=lambda member: _ORDER.get(member.state, len(_ORDER)))
    ]
    head = ["Member", "State", "Progress", tag("th.number", "Cost")]
    return card("Members", table(head, rows, ".members") if rows else None)


def _badge(state: str, text: str) -> Html:
    return tag(f"span.badge.{_TONES.get(state, 'plain')}", text)
