"""Builds HTML, escaping every string that did not come from `tag`."""

from collections.abc import Iterable
from html import escape
from typing import Any

from stepwell_common.strict_json import strict_json


class Html(str):
    """Markup that has been escaped already."""


def join(children: Iterable[Any]) -> Html:
    return Html("".join(c if isinstance(c, Html) else escape(str(c)) for c in children if c is not None))


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """Build an element. `name` may carry classes, as in "td.number"; in attributes, `_` means `-`."""
    name, _, classes = name.partition(".")
    written = f' class="{classes.replace(".", " ")}"' if classes else ""
    for key, value in attributes.items():
        if value is not None:
            written += f' {key.replace("_", "-")}="{escape(str(value))}"'
    return Html(f"<{name}{written}>" + ("" if name == "input" else f"{join(children)}</{name}>"))


def table(head: Iterable[str], rows: Iterable[Html], classes: str = "") -> Html:
    cells = (cell if isinstance(cell, Html) else tag("th", cell) for cell in head)
    whole = tag("table", tag("thead", tag("tr", *cells)), tag("tbody", *rows))
    return tag(f"div.scroll{classes}", whole, tabindex=0)


def card(title: str, body: Html | None, *more: Html | None) -> Html | None:
    return None if body is None else tag("div.card", tag("h3", title), body, *more)


def script_json(value: Any) -> Html:
    """Serialize data for a script element. With no "<" in it, nothing in the data can end the element."""
    return Html(strict_json(value, indent=None, non_finite=lambda _: None).replace("<", "\\u003c"))
