"""Applies a model's chat template, and finds where each answer starts.

Each chat is rendered and tokenized whole, so its tokens are those of `apply_chat_template`. The template
needs no `{% generation %}` block: an answer starts where its text does or, if the template changes that text,
where a marker in its place does. The prompt is the token prefix that the text up to there shares with every
chat, so a token that straddles the boundary in one chat is scored in all.

Where a whole chat lacks something that inference has, the text is instead the generation prompt followed by
what the model must write. Where inference lacks it too, the row is refused.
"""

import os
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from executor import UsageError
from posttrain.data.dialect import END_THINK, THINK, Dialect, has_reasoning, split_reasoning
from posttrain.data.formats import ChatExample
from posttrain.data.messages import Message
from posttrain.data.rows import BadRow
from posttrain.data.survival import TurnChecker
from posttrain.data.templates import NAMED_TEMPLATES, TEMPLATE_CHOICES
from posttrain.hf import folders

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it warns that PyTorch is missing

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

_MARKER = "STEPWELL0ANSWER0MARKER"
_HELLO, _MARKED = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARKER}
# The renderer's own arguments, which a row must not set.
_RESERVED = {"messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message"}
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
    return [each.ids for each in _backend(tokenizer).encode_batch_fast(texts, add_special_tokens=False)]


def encode_with_offsets(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[tuple[int, int]]]:
    """Tokenize with a fast tokenizer, and give the span of characters that each token covers."""
    encoding = _backend(tokenizer).encode(text, add_special_tokens=False)
    return encoding.ids, encoding.offsets


def _backend(tokenizer: Tokenizer) -> Any:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return backend


class ChatTemplate:
    """A tokenizer's chat template, or another. `kwargs` are its variables, unless a row has its own."""

    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, kwargs: dict[str, Any] | None = None
    ):
        if not (template or tokenizer.chat_template):
            raise UsageError(
                "The tokenizer has no chat template, as is usual for a base model. Set `chat_template=` to "
                f"{TEMPLATE_CHOICES}, or `tokenizer=` to the model's instruction-tuned sibling."
            )
        self.tokenizer, self._kwargs = tokenizer, kwargs or {}
        self.template: str = tokenizer.get_chat_template(template)
        self._names = set(re.findall(r"\w+", self.template)) - _RESERVED
        if unknown := self.unused(kwargs or {}):
            raise UsageError(f"chat_template_kwargs has {unknown[0]}, which the chat template does not take.")
        self._variables = tokenizer.special_tokens_map | {"strftime_now": _TEMPLATE_DATE.strftime}
        self._variables |= kwargs or {}
        self._dialect, self._turns = Dialect(self._render), TurnChecker(self.template)
        self._check_special_tokens()
        try:
            probe = self._render([_HELLO, _MARKED])
        except BadRow as error:
            raise UsageError(f"The chat template cannot render a question and its answer: {error}.") from None
        self._opening, found, self._ending = probe.rpartition(_MARKER)
        if not found:
            raise UsageError("The chat template does not print the assistant's answer.")
        starts = map(tokenizer.convert_ids_to_tokens, self._control_tokens(self._opening))
        self._start_texts = tuple(text for text in starts if text not in (THINK, END_THINK))
        self._stop_texts = tuple(map(tokenizer.convert_ids_to_tokens, self.stop_tokens()))

    def for_tokenizer(self, tokenizer: Tokenizer) -> "ChatTemplate":
        """Return another model's own template, or else this one, with the variables that it takes."""
        template = None if tokenizer.chat_template else self.template
        unused = ChatTemplate(tokenizer, template).unused(self._kwargs)
        return ChatTemplate(tokenizer, template, {k: v for k, v in self._kwargs.items() if k not in unused})

    def unused(self, variables: dict[str, Any]) -> list[str]:
        """Name the variables that the template never reads. Lost tools are an error of their own."""
        return [name for name in variables if name not in self._names and name != "tools"]

    def render(self, example: ChatExample) -> list[str]:
        """Return the text before the answer, followed by the whole chat for each answer."""
        prompt = example.prompt
        if any(message["content"].startswith(self._start_texts) for message in prompt[:2]):
            raise BadRow("already_templated", "the prompt begins with a token that the chat template adds")
        if prompt[-1]["role"] == "assistant":
            raise BadRow("malformed", "the prompt ends with a turn of the assistant")
        answers = list(map(self._without_stop_tokens, example.answers))
        chats = [self._whole(example, answer) for answer in answers]
        opening = self._text_before(example, answers, chats)
        if any(map(has_reasoning, answers)):
            asking = self._asking(example)
            chats = [
                self._with_reasoning(example, *each, opening, asking)
                for each in zip(answers, chats, strict=True)
            ]
            starts = [text for text in (opening, asking) if all(chat.startswith(text) for chat in chats)]
            opening = max(starts, key=len, default=asking)
        if any(self._lost(example, [answer]) for answer in answers):
            opening, *chats = self._after_generation_prompt(example, answers, opening, chats)
        for answer, chat in zip(answers, chats, strict=True):
            self._refuse_loss(self._turns.cut(chat, prompt, answer))
        return [opening, *chats]

    def encode_prompt(self, example: ChatExample) -> list[int]:
        """Tokenize a prompt for generation, up to where the model starts to answer."""
        try:
            return encode(self.tokenizer, [self.render_prompt(example)])[0]
        except BadRow as error:
            start = example.prompt[-1]["content"][:60]
            raise UsageError(f"The prompt {start!r} cannot be used: {error}.") from None

    def render_prompt(self, example: ChatExample) -> str:
        self._refuse_loss(self._lost(example, []))
        asking = self._asking(example)
        self._refuse_loss(self._turns.cut(asking, example.prompt))
        return asking

    def render_replies(self, example: ChatExample, replies: list[Message]) -> str:
        """Return the text from the end of an answer to `example`, over `replies`, up to the next answer."""
        chat = example._replace(prompt=[*example.prompt, _MARKED, *replies])
        return self.render_prompt(chat).rpartition(_MARKER)[2]

    def stop_tokens(self) -> list[int]:
        """Return the token that ends an assistant's turn, and the tokenizer's EOS."""
        tokens = (*self._control_tokens(self._ending)[:1], self.tokenizer.eos_token_id)
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def _control_tokens(self, text: str) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        return [token for token in encode(self.tokenizer, [text])[0] if str(added.get(token, "")).strip()]

    def _without_stop_tokens(self, answer: Message) -> Message:
        """Remove stop tokens from the end of an answer, since the template adds its own."""
        text = answer["content"]
        while (closed := text.rstrip()).endswith(self._stop_texts):
            text = next(closed.removesuffix(each) for each in self._stop_texts if closed.endswith(each))
        if not (text.strip() or "tool_calls" in answer or "function_calls" in answer):
            raise BadRow("empty_answer", "an answer is blank")
        return answer | {"content": text}

    def _whole(self, example: ChatExample, answer: Message) -> str:
        return self._render_example(example, [answer])

    def _asking(self, example: ChatExample) -> str:
        """Return the text that the model is given at inference."""
        return self._render_example(example, [], add_generation_prompt=True)

    def _text_before(self, example: ChatExample, answers: list[Message], chats: list[str]) -> str:
        """Return the text up to where an answer without reasoning starts."""
        endings = [answer["content"] + self._ending for answer in answers]
        opening = chats[0].removesuffix(endings[0])
        is_text = all(len(answer) == 2 and not has_reasoning(answer) for answer in answers)
        if is_text and all(chat == opening + ending for chat, ending in zip(chats, endings, strict=True)):
            return opening
        opening, found, _ = self._whole(example, _MARKED).rpartition(_MARKER)
        if not found:
            raise BadRow("template_error", "the chat template does not print the assistant's answer")
        return opening

    def _with_reasoning(
        self, example: ChatExample, answer: Message, chat: str, opening: str, asking: str
    ) -> str:
        """Return `chat`, or if the template has dropped its reasoning, what the model must write instead."""
        if not has_reasoning(answer):
            return chat
        thought, rest = split_reasoning(answer)
        pieces = [piece.strip() for piece in re.split(f"{THINK}|{END_THINK}", thought)]
        if any(pieces) and asking.rstrip().endswith(END_THINK):
            raise BadRow("template_error", "the answer has reasoning, but the prompt turns thinking off")
        is_open, written = asking.rstrip().endswith(THINK), _after(asking, chat)
        if all(piece in written for piece in pieces) and (chat.startswith(asking) or not is_open):
            return chat
        if is_open:
            thought = thought.lstrip().removeprefix(THINK).removeprefix(asking[len(asking.rstrip()) :])
        said = {key: value for key, value in answer.items() if key != "reasoning_content"} | {"content": rest}
        return asking + thought + _after(opening, self._whole(example, said))

    def _after_generation_prompt(
        self, example: ChatExample, answers: list[Message], opening: str, chats: list[str]
    ) -> list[str]:
        """Put the answers after the prompt of inference, for a template that prints less once it has one.

        Mistral's prints the system prompt only if the user has the last turn.
        """
        self._refuse_loss(self._lost(example, []))
        for answer in answers:
            self._refuse_loss(self._dialect.lost([_HELLO, answer], has_tools=False))
        asking = self._asking(example)
        if all(chat.startswith(asking) for chat in chats):
            return [opening, *chats]
        lead = _after(self._render([_HELLO], add_generation_prompt=True), self._opening)
        return [asking + lead, *(asking + _after(opening.removesuffix(lead), chat) for chat in chats)]

    def _lost(self, example: ChatExample, answers: list[Message]) -> str | None:
        return self._dialect.lost(example.prompt + answers, "tools" in example.variables, not answers)

    def _refuse_loss(self, piece: str | None) -> None:
        if piece:
            is_tool = "tool" in piece and not piece.startswith("part of")
            fix = "one that prints tools, such as chatml_tools" if is_tool else "one that prints it"
            raise BadRow(
                "lost_in_template", f"the chat template leaves out {piece} (set chat_template= to {fix})"
            )

    def _render_example(self, example: ChatExample, answers: list[Message], **more: bool) -> str:
        variables = {name: value for name, value in example.variables.items() if name in self._names}
        return self._render(self._dialect.adapted(example.prompt + answers), **variables, **more)

    def _render(self, chat: list[Message], /, **variables: Any) -> str:
        """Render as `apply_chat_template` does, but without its slow checks of the arguments."""
        try:
            return render_jinja_template([chat], chat_template=self.template, **self._variables | variables)[
                0
            ][0]
        except TemplateSyntaxError as error:
            raise UsageError(f"The chat template is not valid Jinja (line {error.lineno}): {error}") from None
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow("template_error", f"the chat template says: {error}") from None

    def _check_special_tokens(self) -> None:
        for name, named in NAMED_TEMPLATES.items():
            needed = set(named.special_tokens) if named.template == self.template else set()
            if needed and (missing := needed - self.tokenizer.get_vocab().keys()):
                raise UsageError(
                    f"The chat template {name} needs the token {min(missing)}, which this tokenizer lacks. "
                    "chat_template=plain suits any tokenizer."
                )


def _after(start: str, text: str) -> str:
    """Return what follows the beginning that `text` shares with `start`."""
    return text[len(start if text.startswith(start) else os.path.commonprefix([start, text])) :]  # noqa: RUF071
