"""Chat templates by name, for base models that come without one."""

from pathlib import Path
from typing import NamedTuple

from executor import UsageError


class NamedTemplate(NamedTuple):
    template: str
    special_tokens: tuple[str, ...]  # tokens that the tokenizer must have, or a served model would never stop


def _turns(opening: str, closing: str, assistant: str = "assistant", start: str = "") -> str:
    """Build a chat template. `opening` and `closing` are Jinja expressions that may use `role`."""
    return (
        f"{start}{{% for message in messages %}}"
        f"{{% set role = '{assistant}' if message.role == 'assistant' else message.role %}}"
        f"{{{{ {opening} + message.content + {closing} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{% set role = '{assistant}' %}}{{{{ {opening} }}}}{{% endif %}}"
    )


_BOS = "{{ bos_token or '' }}"
NAMED_TEMPLATES = {
    "chatml": NamedTemplate(
        _turns(r"'<|im_start|>' + role + '\n'", r"'<|im_end|>\n'"), ("<|im_start|>", "<|im_end|>")
    ),
    "llama3": NamedTemplate(
        _turns(r"'<|start_header_id|>' + role + '<|end_header_id|>\n\n'", "'<|eot_id|>'", start=_BOS),
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "gemma": NamedTemplate(
        _turns(r"'<start_of_turn>' + role + '\n'", r"'<end_of_turn>\n'", assistant="model", start=_BOS),
        ("<start_of_turn>", "<end_of_turn>"),
    ),
    "plain": NamedTemplate(
        _turns(r"role.title() + ':\n'", r"(eos_token if role == 'assistant' else '') + '\n\n'", start=_BOS),
        (),
    ),
}
TEMPLATE_CHOICES = f"{', '.join(NAMED_TEMPLATES)}, the path of a Jinja file, or a template's text"


def template_text(choice: str | None) -> str | None:
    """Resolve a name or a path to the template's text, so that the text is what gets hashed."""
    if choice is None or "{{" in choice:
        return choice
    if choice in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[choice].template
    try:
        return Path(choice).read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        raise UsageError(f"chat_template must be {TEMPLATE_CHOICES}, not {choice!r}.") from None
