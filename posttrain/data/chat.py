"""Turns exchanges into tokens through the model's own chat template.

Each side is rendered and tokenized whole, so its tokens are those of `apply_chat_template`. The template
needs no `{% generation %}` block: an answer starts where its text does, or, if the template changes that
text, where a marker in its place does. The prompt is the run of tokens that the text up to there and all
sides have in common, so a token that straddles the boundary on one side is scored on both.
"""

import os
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from executor import UsageError
from posttrain import folders
from posttrain.data.shapes import Exchange
from posttrain.data.turns import Message, Unusable
from posttrain.templates import HOW_TO_NAME_ONE, STYLES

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
    """Adds no BOS or EOS: a template writes its own, and the tokenizer would add a second of each."""
    if not tokenizer.is_fast:
        return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None):
        if not (template or tokenizer.chat_template):
            raise UsageError(
                "The tokenizer has no chat template, as is usual for a base model. Set `chat_template=` to "
                f"{HOW_TO_NAME_ONE}, or `tokenizer=` to the model's instruction-tuned sibling."
            )
        self.tokenizer = tokenizer
        self.template: str = tokenizer.get_chat_template(template)
        self._variables = tokenizer.special_tokens_map | {"strftime_now": _TEMPLATE_DATE.strftime}
        self._check_style()
        try:
            opening, found, self._ending = self._render(
                [_turn("user", "Hello"), _turn("assistant", _MARKER)]
            ).rpartition(_MARKER)
        except Unusable as why:
            raise UsageError(f"A question with an answer cannot be written out: {why}.") from None
        if not found:
            raise UsageError("The chat template does not print the assistant's answer.")
        self._openers = tuple(map(tokenizer.convert_ids_to_tokens, self._control_tokens(opening)))
        self._closers = tuple(map(tokenizer.convert_ids_to_tokens, self.stop_tokens()))

    def render(self, exchange: Exchange) -> list[str]:
        """The text before the answer, then the whole chat for each answer."""
        if any(message["content"].startswith(self._openers) for message in exchange.prompt[:2]):
            raise Unusable("already_templated", "the prompt begins with a token that the chat template adds")
        answers = list(map(self._unclosed, exchange.answers))
        chats = [self._render([*exchange.prompt, _turn("assistant", answer)]) for answer in answers]
        prompt = chats[0].removesuffix(answers[0] + self._ending)
        if any(chat != prompt + answer + self._ending for chat, answer in zip(chats, answers, strict=True)):
            marked = self._render([*exchange.prompt, _turn("assistant", _MARKER)])
            prompt, found, _ = marked.rpartition(_MARKER)
            if not found:
                raise Unusable("template_error", "the chat template does not print the assistant's answer")
        return [prompt, *chats]

    def question(self, prompt: list[Message]) -> list[int]:
        """The tokens after which the model starts to answer."""
        try:
            return encode(self.tokenizer, [self._render(prompt, add_generation_prompt=True)])[0]
        except Unusable as why:
            raise UsageError(f"The prompt {prompt[-1]['content'][:60]!r} cannot be used: {why}.") from None

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)

    def stop_tokens(self) -> list[int]:
        """The token that closes an assistant's turn, and the tokenizer's own end of text."""
        tokens = (*self._control_tokens(self._ending)[:1], self.tokenizer.eos_token_id)
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def _control_tokens(self, text: str) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        return [token for token in encode(self.tokenizer, [text])[0] if str(added.get(token, "")).strip()]

    def _unclosed(self, answer: str) -> str:
        """Some files end each answer with the token that the template is about to add."""
        while (closed := answer.rstrip()).endswith(self._closers):
            answer = next(closed.removesuffix(each) for each in self._closers if closed.endswith(each))
        if not answer.strip():
            raise Unusable("empty_answer", "an answer is blank")
        return answer

    def _render(self, chat: list[Message], add_generation_prompt: bool = False) -> str:
        """What `apply_chat_template` calls, less its checks of the arguments, which take longer."""
        try:
            return render_jinja_template(
                [chat],
                chat_template=self.template,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )[0][0]
        except TemplateSyntaxError as error:
            raise UsageError(
                f"The chat template is not valid Jinja: {error}, on line {error.lineno}."
            ) from None
        except TemplateError as error:
            raise Unusable("template_error", f"the chat template says: {error}") from None

    def _check_style(self) -> None:
        for name, style in STYLES.items():
            if style.template == self.template and (
                lacks := set(style.needs) - self.tokenizer.get_vocab().keys()
            ):
                raise UsageError(
                    f"The chat template {name} needs the token {min(lacks)}, which this tokenizer lacks. "
                    "chat_template=plain suits any tokenizer."
                )


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}
