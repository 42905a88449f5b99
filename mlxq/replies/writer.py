"""One reply in the making: it tells mlx-lm how to choose tokens, and turns those into events."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from random import Random
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.replies.events import Content, End, Event, Scored, ToolCall
from mlxq.replies.parsers import Part
from mlxq.replies.prompts import Prompt
from mlxq.replies.sampling import Sampling
from mlxq.replies.text import Detokenizer, StopFilter

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    max_tokens: int
    sampling: Sampling
    random: Random = field(default_factory=Random)
    stop: Collection[str] = ()
    top_logprobs: int | None = None
    """With a number, each token of the answer is `Scored`, beside this many of the likeliest."""


def _scored(token: int, logprobs: mx.array, count: int) -> Scored:
    count = min(count, len(logprobs))
    tokens = [token, *(mx.argpartition(-logprobs, count - 1)[:count].tolist() if count else ())]  # type: ignore[misc]
    values = mx.maximum(logprobs[mx.array(tokens)].astype(mx.float32), _LEAST_LOGPROB).tolist()
    own, *likeliest = zip(tokens, values, strict=True)  # type: ignore[arg-type]
    return Scored(own, sorted(likeliest, key=lambda pair: -pair[1]))


class ReplyWriter:
    """Make it in the thread that runs the model."""

    def __init__(self, tokenizer: Any, task: Task) -> None:
        self.task, self.tokens, self.has_ended = task, list[int](), False
        self._text, self._stops = Detokenizer(tokenizer), StopFilter(task.stop)
        self._parser, self._ends, self._calls = task.prompt.new_parser(), tokenizer.eos_token_ids, 0
        self._constraint = None
        if task.prompt.grammar:
            from mlxq.replies.grammar import Constraint

            self._constraint = Constraint(tokenizer, task.prompt.grammar, task.prompt.new_parser)
        self.sampler = task.sampling.sampler(task.random, sorted(self._ends))
        self.processors = task.sampling.processors(task.prompt.tokens, self._constraint)

    def _checked(self, contents: Iterable[Content]) -> list[Event]:
        events: list[Event] = []
        for content in map(self.task.prompt.tools.checked, contents):
            if not self._has_enough_calls():
                self._calls += isinstance(content, ToolCall)
                events.append(content)
        return events

    def _has_enough_calls(self) -> bool:
        return bool(self._calls) and not self.task.prompt.tools.is_parallel

    def add(self, token: int, logprobs: mx.array) -> list[Event]:
        """The events that the next token completes. After an `End`, the reply takes no more."""
        if self._constraint and self._constraint.fault:
            raise MlxqError(f"The schema is too complex to enforce: {self._constraint.fault}. Simplify it.")
        self.tokens.append(token)
        is_end, was_answer = token in self._ends, self._parser.part is Part.ANSWER
        is_last = is_end or len(self.tokens) >= self.task.max_tokens
        text = "" if is_end else self._text.add(token)
        text = self._stops.add(text + self._text.rest() if is_last else text, is_last)
        events = self._checked(self._parser.feed(text))
        if (
            self.task.top_logprobs is not None
            and was_answer
            and self._parser.part is Part.ANSWER
            and not is_end
        ):
            events.append(_scored(token, logprobs, self.task.top_logprobs))
        is_whole = is_end or self._stops.has_stopped or self._has_enough_calls()
        if not (is_whole or is_last):
            return events
        self.has_ended = True
        events += self._checked(self._parser.finish(is_whole))
        return [*events, End(("tool_calls" if self._calls else "stop") if is_whole else "length")]
