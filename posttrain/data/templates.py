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


# ChatML with the tags for tools that Hermes and Qwen use, and that vLLM's `hermes` parser reads.
_CHATML_TOOLS = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else '' -%}
{%- if tools -%}
  {{- '<|im_start|>system\n' + (system + '\n\n' if system else '') + 'You can call these tools:\n<tools>' -}}
  {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor -%}
  {{- '\n</tools><|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response><|im_end|>\n' -}}
  {%- elif not (tools and loop.first and message.role == 'system') -%}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') -}}
    {%- for call in message.tool_calls or [] -%}
      {{- ('\n' if message.content or not loop.first else '') + '<tool_call>\n' -}}
      {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif -%}
""".strip()
_BOS = "{{ bos_token or '' }}"
NAMED_TEMPLATES = {
    "chatml": NamedTemplate(
        _turns(r"'<|im_start|>' + role + '\n'", r"'<|im_end|>\n'"), ("<|im_start|>", "<|im_end|>")
    ),
    "chatml_tools": NamedTemplate(_CHATML_TOOLS, ("<|im_start|>", "<|im_end|>")),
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
