"""Teachers, which give their log-probs of a student's answers: a local model, or an endpoint.

A teacher sees each turn in its own chat template. Where the student has ended its turn, the teacher is asked
about its own end of turn, so that stopping is taught too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from executor import UsageError
from posttrain.data.chat import ChatTemplate, encode, encode_with_offsets
from posttrain.data.rows import BadRow
from posttrain.data.token_cache import Example
from posttrain.endpoint.client import Client
from posttrain.hf import folders
from posttrain.nn import models
from posttrain.nn.logprobs import ForwardConfig, score_tokens
from posttrain.planning.execution_plan import ExecutionPlan, Kernel
from posttrain.planning.packing import pack_by_token
from posttrain.planning.rollout_shapes import merge_tokens
from posttrain.rollouts.alignment import starts_after, text_and_starts
from posttrain.rollouts.calls import on_first_host
from posttrain.rollouts.episodes import Turn, opened_reasoning
from posttrain.sampling.sampler import context_length


class Opinion(NamedTuple):
    """A teacher's log-probs of one answer, and where its tokens and the student's start."""

    logprobs: Sequence[float]
    starts: Sequence[int]
    student_starts: Sequence[int]


class Teacher(Protocol):
    @property
    def parameters(self) -> int:
        """How many weights it keeps on the devices."""

    @property
    def tokens_used(self) -> int:
        """How many tokens it has been paid for in this attempt."""

    def score(self, turns: Sequence[Turn], plan: ExecutionPlan) -> list[Opinion]: ...


@dataclass(frozen=True)
class Translator:
    """Writes a student's turns as the teacher would see them."""

    student: ChatTemplate
    teacher: ChatTemplate

    @cached_property
    def shares_vocabulary(self) -> bool:
        return self.student.tokenizer.get_vocab() == self.teacher.tokenizer.get_vocab()

    @cached_property
    def end_of_turn(self) -> int:
        if not (stops := self.teacher.stop_tokens()):
            raise UsageError("The teacher has no token that ends a turn. Give another teacher_tokenizer.")
        return stops[0]

    def prompt(self, turn: Turn) -> str:
        try:
            text = self.teacher.render_prompt(turn.chat)
        except BadRow as error:
            raise UsageError(f"The teacher cannot be given a prompt: {error}.") from None
        return text.removesuffix(opened_reasoning(text)) + turn.opened

    def tokens(self, turn: Turn) -> list[int]:
        """Return the answer in a vocabulary that both have."""
        *tokens, last = turn.answer.tokens
        ends_its_turn = turn.answer.finish == "stop_token" and last == self.student.stop_tokens()[0]
        return [*tokens, self.end_of_turn if ends_its_turn else last]

    def text(self, turn: Turn) -> tuple[str, list[int]]:
        """Return the answer as text, and where each of the student's tokens starts in it."""

        def decode(tokens: Sequence[int]) -> str:
            return self.student.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

        if turn.answer.finish != "stop_token":
            return text_and_starts(turn.answer.tokens, decode)
        text, starts = text_and_starts(turn.answer.tokens[:-1], decode)
        return text + self.teacher.tokenizer.decode([self.end_of_turn]), [*starts, len(text)]


@dataclass(frozen=True)
class LocalTeacher:
    folder: Path
    translator: Translator
    precision: str
    tokens_used = 0

    @property
    def parameters(self) -> int:
        return folders.read_architecture(self.folder).parameters

    @cached_property
    def _weights(self) -> tuple[models.PyTree, models.PyTree]:
        return models.load_policy(self.folder, None, self.precision)

    def score(self, turns: Sequence[Turn], plan: ExecutionPlan) -> list[Opinion]:
        examples, starts, student_starts = zip(*map(self._tokenize, turns), strict=True)
        scored = [example for example in examples if example.scored]
        longest = max((len(example.prompt) + example.scored for example in scored), default=0)
        self._check(scored, longest)
        shares = plan.scoring.shared and folders.read_architecture(self.folder).shares_prefixes(longest)
        shape = replace(plan.scoring, shared=shares)
        while longest > shape.length or any(example.scored > shape.scored for example in scored):
            shape = replace(shape, length=2 * shape.length, scored=2 * shape.length)
        # Whether the fused kernel can be used was decided for the student.
        kernel = Kernel.LARGE_BLOCKS if plan.attention == Kernel.FUSED else plan.attention
        forward = ForwardConfig(self.precision, kernel)
        distinct, merged = merge_tokens(scored)
        logprobs = score_tokens(*self._weights, pack_by_token(distinct, [shape]), forward, plan.lanes)[merged]
        if not np.isfinite(logprobs).all():
            raise FloatingPointError(f"The teacher in {self.folder} gives log-probs that are not finite.")
        parts = np.split(logprobs, np.cumsum([example.scored for example in examples])[:-1])
        return [Opinion(p.tolist(), *rest) for p, *rest in zip(parts, starts, student_starts, strict=True)]

    def _tokenize(self, turn: Turn) -> tuple[Example, Sequence[int], Sequence[int]]:
        tokenizer, prompt = self.translator.teacher.tokenizer, self.translator.prompt(turn)
        if self.translator.shares_vocabulary and max(turn.answer.tokens) < len(tokenizer):
            [asked], answer = encode(tokenizer, [prompt]), self.translator.tokens(turn)
            return Example(np.array(asked), (np.array(answer),)), range(len(answer)), range(len(answer))
        text, student_starts = self.translator.text(turn)
        tokens, spans = encode_with_offsets(tokenizer, prompt + text)
        starts = starts_after(len(prompt), spans)
        before, after = np.split(tokens, [len(tokens) - len(starts)])
        return Example(before, (after,)), starts, student_starts

    def _check(self, examples: list[Example], longest: int) -> None:
        if longest > (context := context_length(self.folder) or longest):
            raise UsageError(
                f"The teacher's context is {context} tokens, but a prompt and its answer have {longest}. "
                "Lower max_tokens or max_length."
            )
        size = folders.read_architecture(self.folder).vocab_size
        if any(max(example.prompt.max(), example.answers[0].max()) >= size for example in examples):
            raise UsageError(f"The teacher in {self.folder} has a different vocabulary from its tokenizer.")


@dataclass(frozen=True)
class RemoteTeacher:
    client: Client
    translator: Translator
    parameters = 0

    @property
    def tokens_used(self) -> int:
        return self.client.usage["input_tokens"] + self.client.usage["output_tokens"]

    def score(self, turns: Sequence[Turn], plan: ExecutionPlan) -> list[Opinion]:
        return on_first_host(lambda: self._score(turns))

    def _score(self, turns: Sequence[Turn]) -> list[Opinion]:
        asked = [(self.translator.prompt(turn), *self.translator.text(turn)) for turn in turns]
        texts = list(dict.fromkeys(prompt + text for prompt, text, _ in asked))
        replies, opinions = dict(zip(texts, self.client.score(texts), strict=True)), []
        for prompt, text, student_starts in asked:
            spans = [span for span in replies[prompt + text] if span.end > len(prompt)]
            starts = starts_after(len(prompt), [(span.start, span.end) for span in spans])
            opinions.append(Opinion([span.logprob for span in spans], starts, student_starts))
        return opinions
