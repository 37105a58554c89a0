"""Turns pairs into tokens through the model's own chat template.

Each side is rendered and tokenized whole, so its tokens are those of `apply_chat_template`. To find where
the answer starts, the chat is rendered once more with a marker for an answer; the template needs no
`{% generation %}` block. The prompt is the run of tokens that this text and both sides have in common, so a
token that straddles the boundary on one side is scored on both.
"""

import os
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from jinja2 import TemplateError

from executor import UsageError
from posttrain.data.shapes import Message, Pair, Unusable

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it warns that PyTorch is missing

from transformers import AutoTokenizer

_MARKER = "STEPWELL0ANSWER0MARKER"
# Some templates print today's date, which would make the same step give other tokens tomorrow.
_TEMPLATE_DATE = date(2024, 7, 26)

type Tokens = tuple[list[int], ...]  # the prompt, then each answer


class Chat:
    def __init__(self, folder: Path, template: str | None = None):
        if not (folder / "tokenizer_config.json").is_file():
            raise UsageError(f"{folder} has no tokenizer_config.json. Name a tokenizer with `tokenizer=`.")
        self.tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        if not (template or self.tokenizer.chat_template):
            raise UsageError(
                "The tokenizer has no chat template, as is usual for a base model. Set `tokenizer=` to its "
                "instruction-tuned sibling, or `chat_template=` to the text of a Jinja template."
            )
        self.template: str = self.tokenizer.get_chat_template(template)

    def render(self, pair: Pair) -> list[str]:
        """The text before the answer, then the whole chat for each answer."""
        marked, *chats = (self._render(pair.prompt, answer) for answer in (_MARKER, *pair.answers))
        prompt, found, _ = marked.rpartition(_MARKER)
        if not found:
            raise Unusable("template_error", "the chat template does not print the assistant's answer")
        return [prompt, *chats]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # The template writes BOS and EOS itself; the tokenizer would add a second of each.
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return batch["input_ids"]

    def stop_tokens(self) -> list[int]:
        """The token that closes an assistant's turn, and the tokenizer's own end of text."""
        ending = self._render([{"role": "user", "content": "Hello"}], _MARKER).rpartition(_MARKER)[2]
        added = self.tokenizer.added_tokens_decoder
        closing = [
            token for token in self.encode([ending])[0] if token in added and str(added[token]).strip()
        ]
        return [token for token in (*closing[:1], self.tokenizer.eos_token_id) if token is not None]

    def _render(self, prompt: list[Message], answer: str) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [*prompt, {"role": "assistant", "content": answer}],
                chat_template=self.template,
                tokenize=False,
                strftime_now=_TEMPLATE_DATE.strftime,
            )
        except TemplateError as error:
            raise Unusable("template_error", f"the chat template says: {error}") from None


def split_prompt(prompt: list[int], chats: Sequence[list[int]], max_length: int) -> Tokens:
    longest = max(map(len, chats))
    if longest > max_length:
        raise Unusable("too_long", f"it has {longest} tokens and max_length is {max_length}")
    shared = len(os.path.commonprefix([prompt, *chats]))  # noqa: RUF071  (of token lists, not paths)
    answers = [chat[shared:] for chat in chats]
    if shared == 0 or not all(answers):
        raise Unusable("template_error", "the chat template leaves no tokens for the prompt or an answer")
    if answers[0] == answers[1]:
        raise Unusable("identical_answers", "chosen and rejected have the same tokens")
    return (prompt[:shared], *answers)
