"""A conversation with a model, one answer at a time."""

from collections.abc import Iterator
from pathlib import Path

from executor import UsageError
from posttrain.data.chat import ChatTemplate
from posttrain.data.formats import ChatExample
from posttrain.data.messages import Message
from posttrain.hf import folders
from posttrain.nn import devices, models
from posttrain.sampling.sampler import Prompt, Sampler, context_length
from posttrain.settings import Precision, Sampling, check


class Conversation:
    """Talks to what `run` trained from `base`, in at most `max_length` tokens."""

    def __init__(
        self,
        base: Path,
        run: Path | None,
        chat: ChatTemplate,
        sampling: Sampling,
        precision: Precision,
        max_length: int,
    ) -> None:
        folder = folders.config_folder(base, run)
        max_length = min(max_length, context_length(folder) or max_length)
        self._room, self._chat, self._seed = max_length - sampling.max_tokens, chat, sampling.seed
        check(self._room > 0, "max_tokens", sampling.max_tokens, f"below the maximum length, {max_length}")
        stops, decode = folders.stop_tokens(base, chat.stop_tokens()), chat.tokenizer.decode
        with devices.use_mesh():
            self._policy = models.load_policy(base, run, precision)
        self._sampler = Sampler(
            folder, sampling, precision, stops, decode, longest_prompt=self._room, prompts=1
        )
        self._answers = 0

    def answer(self, messages: list[Message]) -> Iterator[str]:
        """Yield the next answer in pieces, as it is sampled. Each call has new random numbers."""
        tokens = self._chat.encode_prompt(ChatExample(messages, (), {}))
        if len(tokens) > self._room:
            raise UsageError(
                f"The conversation has {len(tokens):,} tokens, and there is room for {self._room:,}."
            )
        prompt, shown = Prompt(tokens, [(self._seed, self._answers)]), 0
        self._answers += 1
        with devices.use_mesh():
            for answer in self._sampler.stream(self._policy, [prompt]):
                text = self._sampler.text(answer)
                if not answer.finish:  # The next token may complete a character.
                    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
                yield text[shown:]
                shown = max(shown, len(text))
