"""A row's columns: the names that they go by, the user's mapping of them, and which of them were used."""

from typing import Any

from posttrain.data.csv_cells import parse_literal
from posttrain.data.messages import fields_of, unused_keys
from posttrain.data.rows import BadRow, column_name

# The names that a column goes by, in order of preference.
CHAT = ("messages", "conversations", "conversation")
PROMPT = ("prompt", *CHAT, "question")
CHOSEN = ("chosen", "preferred_output", "chosen_messages")
REJECTED = ("rejected", "non_preferred_output", "rejected_messages")
COMPLETION = ("completion", "response", "output", "answer")
SYSTEM = ("system", "system_prompt")
REASONING = ("reasoning_content", "thinking", "reasoning")
TOOLS = ("tools", "functions")
LABEL = ("label", "kto_tag", "train", "loss", "loss_weight", "weight")
CANDIDATES = ("completions", "responses", "generations")
MEDIA = ("images", "image", "image_url", "videos", "video", "audios", "audio")
_SYNONYMS = {
    "prompt": (*PROMPT, "instruction", "input"),
    "messages": (*PROMPT, *COMPLETION),
    "chosen": (*CHOSEN, *COMPLETION),
    "rejected": REJECTED,
    "completion": COMPLETION,
    "system": SYSTEM,
    "reasoning": REASONING,
    "tools": TOOLS,
    "label": LABEL,
    "images": MEDIA,
}
# Those by which a CSV's header is found.
COLUMNS = frozenset(
    [*PROMPT, "instruction", "input", "context", *CHOSEN, *REJECTED, *COMPLETION, *SYSTEM, "text"]
)
_EMPTY: tuple = ("", "[]", "{}", [], {})


class Fields(dict[str, Any]):
    """A row's values by column. Those that reach the tokens are added to `used`."""

    def __init__(self, values: dict[str, Any], ignores_media: bool = False) -> None:
        super().__init__(values)
        self.ignores_media = ignores_media  # The user has asked to train on the text alone.
        self.used: set[str] = set()
        self.left_out: list[str] = []  # Pieces of used columns that reach no token.

    def find(self, names: tuple[str, ...]) -> str | None:
        """Name the first of these columns that is not empty, since a CSV has empty cells for unused ones."""
        found = None
        for name in names:
            if name in self:
                found = name
                if self[name]:
                    break
        return found

    def take(self, names: tuple[str, ...]) -> Any:
        """Return the value of the column that `find` names, and mark it as used."""
        if (name := self.find(names)) is None:
            return None
        self.used.add(name)
        return self[name]

    def structure(self, name: str | None) -> Any:
        """Return a column's list or object, which a table holds as text. Anything else gives None."""
        value = self.get(name or "")
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = parse_literal(value)
        return value if isinstance(value, list | dict) else None

    def filled(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in self and self[name] not in _EMPTY]

    def unused(self) -> list[str]:
        """Name the columns, and the keys of their messages, whose values are in no token."""
        keys = [f"{name}.{key}" for name in self.used for key in unused_keys(self[name])]
        columns = [name for name in self if name not in self.used and self[name] not in _EMPTY]
        return columns + keys + self.left_out

    def listed(self) -> str:
        return ", ".join(self)[:300] or "none"


def known_columns(columns: dict[str, str]) -> frozenset[str]:
    return COLUMNS | set(map(column_name, filter(None, columns.values())))


def map_columns(row: Any, columns: dict[str, str], required: bool = False) -> Fields:
    """Return the row's fields, renamed by the user's `columns`. A name that is mapped to "" is left out."""
    if not isinstance(row, dict):
        raise BadRow("malformed", "the row is not an object with named fields")
    fields = Fields(fields_of(row))
    if not columns:
        return fields
    mapped, names = {name: column_name(own) for name, own in columns.items()}, {"", *map(column_name, row)}
    for name, own in mapped.items():
        if required and name != "text" and own not in names:
            raise BadRow("missing_field", f"columns.{name} is {own!r}, but its columns are {fields.listed()}")
    present = {name: own for name, own in mapped.items() if own in names}
    # No column that happens to have a usual name may win over one that the user has named.
    replaced = {other for name in present for other in _SYNONYMS.get(name, [name])} - {*present.values()}
    kept = {
        f"{name} (replaced)" if name in replaced else name: value
        for name, value in fields.items()
        if name not in present.values()
    }
    renamed = {name: fields[own] for name, own in present.items() if own and own in fields}
    return Fields(kept | renamed, ignores_media=mapped.get("images") == "")
