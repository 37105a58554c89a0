"""Chat templates by name, for base models that come without one."""

from pathlib import Path
from typing import NamedTuple

from executor import UsageError


class Style(NamedTuple):
    template: str
    needs: tuple[str, ...]  # tokens that the tokenizer must have, or a served model would never stop


def _turns(opening: str, closing: str, assistant: str = "assistant", start: str = "") -> str:
    """`opening` and `closing` are Jinja expressions, in which `role` is known."""
    return (
        f"{start}{{% for message in messages %}}"
        f"{{% set role = '{assistant}' if message.role == 'assistant' else message.role %}}"
        f"{{{{ {opening} + message.content + {closing} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{% set role = '{assistant}' %}}{{{{ {opening} }}}}{{% endif %}}"
    )


_BOS = "{{ bos_token or '' }}"
STYLES = {
    "chatml": Style(
        _turns(r"'<|im_start|>' + role + '\n'", r"'<|im_end|>\n'"), ("<|im_start|>", "<|im_end|>")
    ),
    "llama3": Style(
        _turns(r"'<|start_header_id|>' + role + '<|end_header_id|>\n\n'", "'<|eot_id|>'", start=_BOS),
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "gemma": Style(
        _turns(r"'<start_of_turn>' + role + '\n'", r"'<end_of_turn>\n'", assistant="model", start=_BOS),
        ("<start_of_turn>", "<end_of_turn>"),
    ),
    "plain": Style(
        _turns(r"role.title() + ':\n'", r"(eos_token if role == 'assistant' else '') + '\n\n'", start=_BOS),
        (),
    ),
}
HOW_TO_NAME_ONE = f"{', '.join(STYLES)}, the path of a Jinja file, or a template's text"


def template_text(choice: str | None) -> str | None:
    """A file is read when the graph is built, so that its text is hashed and its path is not."""
    if choice is None or "{{" in choice:
        return choice
    if choice in STYLES:
        return STYLES[choice].template
    try:
        return Path(choice).read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        raise UsageError(f"chat_template must be {HOW_TO_NAME_ONE}, not {choice!r}.") from None
