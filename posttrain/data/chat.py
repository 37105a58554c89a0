"""Applies a model's chat template, and finds where each answer starts.

Each chat is rendered and tokenized whole, so its tokens are those of `apply_chat_template`. The template
needs no `{% generation %}` block: an answer starts where its text does or, if the template changes that text,
where a marker in its place does. The prompt is the token prefix that the text up to there shares with every
chat, so a token that straddles the boundary in one chat is scored in all.
"""

import os
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from executor import UsageError
from posttrain.data.formats import ChatExample
from posttrain.data.messages import BadRow, Message
from posttrain.data.templates import NAMED_TEMPLATES, TEMPLATE_CHOICES
from posttrain.hf import folders

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it warns that PyTorch is missing

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

_MARKER = "STEPWELL0ANSWER0MARKER"
# Some templates print today's date, which would make the same step give other tokens tomorrow.
_TEMPLATE_DATE = date(2024, 7, 26)

type Tokenizer = Any


def load_tokenizer(path: Path) -> Tokenizer:
    folder = folders.tokenizer_folder(path)
    if not (folder / "tokenizer_config.json").is_file():
        raise UsageError(f"{folder} has no tokenizer_config.json. Name a tokenizer with `tokenizer=`.")
    return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Tokenize without adding BOS or EOS, since a chat template writes its own."""
    if not tokenizer.is_fast:
        return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None):
        if not (template or tokenizer.chat_template):
            raise UsageError(
                "The tokenizer has no chat template, as is usual for a base model. Set `chat_template=` to "
                f"{TEMPLATE_CHOICES}, or `tokenizer=` to the model's instruction-tuned sibling."
            )
        self.tokenizer = tokenizer
        self.template: str = tokenizer.get_chat_template(template)
        self._variables = tokenizer.special_tokens_map | {"strftime_now": _TEMPLATE_DATE.strftime}
        self._check_special_tokens()
        try:
            probe = self._render([_turn("user", "Hello"), _turn("assistant", _MARKER)])
        except BadRow as error:
            raise UsageError(f"The chat template cannot render a question and its answer: {error}.") from None
        opening, found, self._ending = probe.rpartition(_MARKER)
        if not found:
            raise UsageError("The chat template does not print the assistant's answer.")
        self._start_texts = tuple(map(tokenizer.convert_ids_to_tokens, self._control_tokens(opening)))
        self._stop_texts = tuple(map(tokenizer.convert_ids_to_tokens, self.stop_tokens()))

    def render(self, example: ChatExample) -> list[str]:
        """Return the text before the answer, followed by the whole chat for each answer."""
        if any(message["content"].startswith(self._start_texts) for message in example.prompt[:2]):
            raise BadRow("already_templated", "the prompt begins with a token that the chat template adds")
        answers = list(map(self._strip_stop_tokens, example.answers))
        chats = [self._render([*example.prompt, _turn("assistant", answer)]) for answer in answers]
        prompt = chats[0].removesuffix(answers[0] + self._ending)
        if any(chat != prompt + answer + self._ending for chat, answer in zip(chats, answers, strict=True)):
            marked = self._render([*example.prompt, _turn("assistant", _MARKER)])
            prompt, found, _ = marked.rpartition(_MARKER)
            if not found:
                raise BadRow("template_error", "the chat template does not print the assistant's answer")
        return [prompt, *chats]

    def encode_prompt(self, prompt: list[Message]) -> list[int]:
        """Tokenize a prompt for generation, up to where the model starts to answer."""
        try:
            return encode(self.tokenizer, [self._render(prompt, add_generation_prompt=True)])[0]
        except BadRow as error:
            raise UsageError(f"The prompt {prompt[-1]['content'][:60]!r} cannot be used: {error}.") from None

    def stop_tokens(self) -> list[int]:
        """Return the token that ends an assistant's turn, and the tokenizer's EOS."""
        tokens = (*self._control_tokens(self._ending)[:1], self.tokenizer.eos_token_id)
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def _control_tokens(self, text: str) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        return [token for token in encode(self.tokenizer, [text])[0] if str(added.get(token, "")).strip()]

    def _strip_stop_tokens(self, answer: str) -> str:
        """Remove stop tokens from the end of an answer, since the template adds its own."""
        while (closed := answer.rstrip()).endswith(self._stop_texts):
            answer = next(closed.removesuffix(each) for each in self._stop_texts if closed.endswith(each))
        if not answer.strip():
            raise BadRow("empty_answer", "an answer is blank")
        return answer

    def _render(self, chat: list[Message], add_generation_prompt: bool = False) -> str:
        """Render as `apply_chat_template` does, but without its slow checks of the arguments."""
        try:
            variables = self._variables | {"add_generation_prompt": add_generation_prompt}
            return render_jinja_template([chat], chat_template=self.template, **variables)[0][0]
        except TemplateSyntaxError as error:
            raise UsageError(f"The chat template is not valid Jinja (line {error.lineno}): {error}") from None
        except TemplateError as error:
            raise BadRow("template_error", f"the chat template says: {error}") from None

    def _check_special_tokens(self) -> None:
        for name, named in NAMED_TEMPLATES.items():
            needed = set(named.special_tokens) if named.template == self.template else set()
            if needed and (missing := needed - self.tokenizer.get_vocab().keys()):
                raise UsageError(
                    f"The chat template {name} needs the token {min(missing)}, which this tokenizer lacks. "
                    "chat_template=plain suits any tokenizer."
                )


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
