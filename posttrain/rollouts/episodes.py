"""Samples episodes: one answer to a prompt, or a conversation with an environment.

An episode keeps the ids that were sampled. They are never decoded and encoded again, which would change them.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from executor import UsageError
from posttrain.data.chat import ChatTemplate, encode
from posttrain.data.dialect import END_THINK, THINK
from posttrain.data.formats import ChatExample
from posttrain.data.messages import Message, parse_messages
from posttrain.data.prompt_cache import Question
from posttrain.data.rows import BadRow
from posttrain.data.token_cache import Example
from posttrain.rollouts.calls import Caller, keywords_for, name_of, on_first_host
from posttrain.sampling.programs import Policy
from posttrain.sampling.sampler import Answer, Prompt, Sampler
from posttrain.settings import Rollouts

_LAST_TOKENS = 8  # Enough to hold a `<think>` that a template has opened.


class Turn(NamedTuple):
    """One answer of the model's."""

    chat: ChatExample  # the conversation before it
    start: int  # where it is in the episode's tokens
    answer: Answer
    opened: str  # the `<think>` that the template has written for it, if any
    text: str  # with its reasoning


@dataclass
class Episode:
    question: Question
    chat: ChatExample  # the conversation so far
    tokens: list[int]
    turns: list[Turn] = field(default_factory=list)
    truncated: bool = False
    environment: Any = None  # on the first host only
    thread: int | None = None  # in which all of its environment's methods run

    @property
    def completion(self) -> list[Message]:
        return self.chat.prompt[len(self.question.chat.prompt) :]

    @property
    def length(self) -> int:
        """The number of the model's own tokens."""
        return sum(len(turn.answer.tokens) for turn in self.turns)

    @property
    def logprobs(self) -> np.ndarray:
        return np.concatenate([turn.answer.logprobs for turn in self.turns])

    def example(self) -> Example:
        """Return the tokens to train on, in which only the model's own are scored."""
        tokens, is_own = np.array(self.tokens, np.int32), np.zeros(len(self.tokens), bool)
        for turn in self.turns:
            is_own[turn.start : turn.start + len(turn.answer.tokens)] = True
        start = self.turns[0].start
        return Example(tokens[:start], (tokens[start:],), is_own[start:])

    def add(self, *messages: Message) -> None:
        self.chat = self.chat._replace(prompt=[*self.chat.prompt, *messages])

    def transcript(self) -> str:
        """Write out all that followed the prompt."""
        texts = iter(turn.text for turn in self.turns)
        said = [
            (m["role"], next(texts) if m["role"] == "assistant" else m["content"]) for m in self.completion
        ]
        return said[0][1] if len(said) == 1 else "\n".join(f"{role.title()}: {text}" for role, text in said)

    def describe(self) -> str:
        return (
            f"the answer {self.transcript()[:2000]!r} to {self.question.chat.prompt[-1]['content'][:500]!r}"
        )


@dataclass(frozen=True)
class Player:
    """Plays episodes. Every host of a gang must make the same calls, and gets the same episodes."""

    settings: Rollouts
    template: ChatTemplate
    sampler: Sampler
    caller: Caller

    @contextmanager
    def play(
        self, policy: Policy, questions: Sequence[Question], size: int, seed: tuple[int, ...]
    ) -> Iterator[list[Episode]]:
        """Give `size` episodes for each question, group by group, and then close their environments."""
        episodes = [Episode(each, each.chat, list(each.tokens)) for each in questions for _ in range(size)]
        try:
            if self.settings.environment:
                self._start(episodes, self.settings.environment)
            self._take_turns(policy, episodes, size, seed)
            yield episodes
        finally:
            closable = [episode for episode in episodes if hasattr(episode.environment, "close")]
            self._call_each(lambda episode: self.caller.call(episode.environment.close), closable, "close")

    def _take_turns(self, policy: Policy, episodes: list[Episode], size: int, seed: tuple[int, ...]) -> None:
        active = dict(enumerate(episodes))
        for turn in range(self.settings.max_turns):
            seeds = {number: (*seed, *divmod(number, size), turn) for number in active}
            self._answer(policy, [(episode, seeds[number]) for number, episode in active.items()])
            active = {number: episode for number, episode in active.items() if not episode.truncated}
            if self.settings.environment:
                active = self._reply(active, is_last=turn + 1 == self.settings.max_turns)
            if not active:
                break

    def _answer(self, policy: Policy, seeded: list[tuple[Episode, tuple[int, ...]]]) -> None:
        alike: dict[tuple, list[tuple[Episode, tuple[int, ...]]]] = {}  # These share one prefill.
        for episode, seed in seeded:
            room = min(self.settings.max_tokens, self._room(episode))
            alike.setdefault((room, *episode.tokens), []).append((episode, seed))
        prompts = [
            Prompt(tokens, [seed for _, seed in each], room) for (room, *tokens), each in alike.items()
        ]
        for group, answers in zip(alike.values(), self.sampler.sample(policy, prompts), strict=True):
            opened = opened_reasoning(self.template.tokenizer.decode(group[0][0].tokens[-_LAST_TOKENS:]))
            for (episode, _), answer in zip(group, answers, strict=True):
                text = opened + self.sampler.text(answer)
                episode.turns.append(Turn(episode.chat, len(episode.tokens), answer, opened, text))
                episode.tokens += answer.tokens
                episode.truncated = answer.truncated
                episode.add(as_message(text, END_THINK in self.template.template))

    def _room(self, episode: Episode) -> int:
        return len(episode.question.tokens) + self.settings.budget - len(episode.tokens)

    def _start(self, episodes: list[Episode], environment: Callable) -> None:
        def start(episode: Episode) -> Any:
            episode.environment = environment()
            if not hasattr(episode.environment, "reply"):
                raise UsageError(f"The environment {name_of(environment)} needs a method `reply`.")
            method = getattr(episode.environment, "start", lambda: None)
            offered = {**episode.question.columns, "prompt": episode.chat.prompt}
            keywords = keywords_for(method, copy.deepcopy(offered), f"{name_of(environment)}.start")
            added = self.caller.call(method, **keywords)
            if not isinstance(added, str | None):
                raise UsageError(f"{name_of(environment)}.start must return text or None, not {added!r}.")
            return added

        for number, episode in enumerate(episodes):
            episode.thread = number
        texts = on_first_host(lambda: self._call_each(start, episodes, "start"))
        for episode, added in zip(episodes, texts, strict=True):
            if added:
                *earlier, last = episode.chat.prompt
                asked = last | {"content": f"{last['content']}\n\n{added}"}
                episode.chat = episode.chat._replace(prompt=[*earlier, asked])
                episode.question = episode.question._replace(chat=episode.chat)
                episode.tokens = self.template.encode_prompt(episode.chat)
                if self._room(episode) < 1:
                    raise UsageError(
                        "The environment's start leaves no room to answer. Raise episode_tokens."
                    )

    def _reply(self, active: dict[int, Episode], is_last: bool) -> dict[int, Episode]:
        """Pass each answer to its environment, and return the episodes that go on."""

        def reply(episode: Episode) -> list[Message] | None:
            said = self.caller.call(episode.environment.reply, episode.chat.prompt[-1]["content"])
            if not isinstance(said, str | list | dict | None):
                raise TypeError(
                    f"it must return text, messages, or None to end the episode, not {said!r:.200}"
                )
            replies = [] if said is None else parse_messages(said, "user")
            if any(each["role"] == "assistant" for each in replies):
                raise BadRow("malformed", "an environment cannot speak as the assistant")
            return replies

        going_on = {}
        replied = on_first_host(lambda: self._call_each(reply, list(active.values()), "reply"))
        for (number, episode), replies in zip(active.items(), replied, strict=True):
            if replies and not is_last:
                between = self._between_answers(episode.turns[-1], replies)
                episode.truncated = len(between) >= self._room(episode)
                if not episode.truncated:
                    episode.tokens += between
                    episode.add(*replies)
                    going_on[number] = episode
        return going_on

    def _between_answers(self, turn: Turn, replies: list[Message]) -> list[int]:
        """Tokenize what the template puts after an answer, less the stop token if the model wrote it."""
        tokenizer = self.template.tokenizer
        try:
            text = self.template.render_replies(turn.chat, replies)
        except BadRow as error:
            raise UsageError(f"The environment's reply cannot be used: {error}.") from None
        [tokens], last = encode(tokenizer, [text]), turn.answer.tokens[-1]
        is_written = turn.answer.finish == "stop_token" and last in tokens[:2]  # A space may come before it.
        return tokens[tokens.index(last) + 1 :] if is_written else tokens

    def _call_each[T](self, call: Callable[[Episode], T], episodes: list[Episode], method: str) -> list[T]:
        def explained(episode: Episode) -> T:
            try:
                return call(episode)
            except UsageError:
                raise
            except Exception as error:
                where = episode.describe() if episode.turns else repr(episode.question.columns)[:500]
                raise RuntimeError(f"The environment's `{method}` failed on {where}: {error!r}") from error

        return self.caller.results([self.caller.submit(explained, each, each.thread) for each in episodes])


def text_decoder(template: ChatTemplate) -> Callable[[list[int]], str]:
    """Return a function that decodes without special tokens, but for those around reasoning."""
    added = template.tokenizer.added_tokens_decoder.items()
    hidden = {token for token, each in added if each.special and str(each) not in (THINK, END_THINK)}

    def decode(tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in hidden]
        return template.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    return decode


def opened_reasoning(prompt: str) -> str:
    """Return the end of a prompt that leaves the model inside its reasoning."""
    return prompt[prompt.rindex(THINK) :] if prompt.rstrip().endswith(THINK) else ""


def as_message(text: str, model_reasons: bool) -> Message:
    """Split reasoning from the answer. Reasoning that never ends leaves no answer."""
    thought, closed, answer = text.partition(END_THINK)
    if not (model_reasons and (closed or thought.lstrip().startswith(THINK))):
        return {"role": "assistant", "content": text}
    reasoning = thought.lstrip().removeprefix(THINK).strip()
    return {"role": "assistant", "content": answer.lstrip(), "reasoning_content": reasoning}
