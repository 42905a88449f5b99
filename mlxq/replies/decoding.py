"""One reply at a time, through mlx-lm's generation loop."""

import secrets
import sys
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from random import Random
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step, speculative_generate_step

from mlxq.errors import MlxqError
from mlxq.replies.events import End, Event, Reasoning, Text
from mlxq.replies.writer import ReplyWriter, Task
from mlxq.runtime.loading import Loaded
from mlxq.runtime.settings import Settings
from mlxq.source.opening import OpenedModel
from mlxq.walk.ranks import launched_group
from mlxq.wording import argument

OnText = Callable[[str], None]
"""Called with each piece of a reply as it is made."""


@dataclass(frozen=True)
class Reply:
    text: str
    """The answer, without the reasoning."""
    tokens: tuple[int, ...]
    """Every token that was sampled, a stop token included."""
    finish_reason: str
    """`stop`, or `length` if `max_tokens` cut the reply short."""
    tokens_per_second: float
    prompt_tokens: int
    """Those that had to be read: in a chat, the ones that were not in the cache."""
    prompt_tokens_per_second: float
    peak_memory: int
    """The most bytes that MLX has held in this process."""
    drafted_tokens: int = 0
    """Those of `tokens` that the draft model proposed."""
    reasoning: str = ""
    expert_hit_rate: float | None = None
    """With experts on disk: the share of those that the reply's tokens chose which were in memory."""
    read_per_token: int | None = None
    """With experts on disk: the bytes read for each token of the reply."""

    def __repr__(self) -> str:
        text = self.text if len(self.text) <= 100 else f"{self.text[:100]}..."
        return f"<Reply {text!r}: {len(self.tokens)} tokens, finish_reason={self.finish_reason!r}>"


@dataclass
class Transcript:
    """Collects a reply's events, and passes on their text."""

    on_text: OnText | None = None
    on_reasoning: OnText | None = None
    text: str = field(default="", init=False)
    reasoning: str = field(default="", init=False)
    finish_reason: str = field(default="", init=False)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, End):
                self.finish_reason = event.reason
            elif isinstance(event, Text):
                self.text += event.text
            elif isinstance(event, Reasoning):
                self.reasoning += event.text
            listener = self.on_text if isinstance(event, Text) else self.on_reasoning
            if listener and isinstance(event, Text | Reasoning):
                listener(event.text)

    def message(self) -> dict[str, str]:
        """The reply as a turn of a conversation."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text} | reasoning


def most_tokens(model: Loaded | OpenedModel, prompt: int, settings: Settings) -> int:
    """The longest reply to `prompt` tokens that ends within the context. Refuses a longer prompt."""
    wanted = settings["max_tokens"] if settings["max_tokens"] > 0 else sys.maxsize
    if not (context := model.context) or settings["max_kv_size"]:  # a rotating cache forgets instead
        return wanted
    if prompt >= context:
        within = f" within {argument('max_memory')}" * bool(
            isinstance(model, Loaded) and model.memory.is_strict
        )
        raise MlxqError(
            f"The prompt has {prompt:,} tokens, and the context of {model.name}{within} is {context:,}, "
            "reply included. Shorten it."
        )
    return min(wanted, context - prompt)


def seeded(settings: Settings) -> Random:
    """Ranks that sampled different tokens would each go on with a different text, so they share a seed."""
    seed: Any = settings["seed"]
    if seed is None and (group := launched_group()):
        seed = mx.distributed.all_max(mx.array(secrets.randbits(31)), group=group, stream=mx.cpu).item()
    return Random(seed)


def token_steps(
    loaded: Loaded,
    writer: ReplyWriter,
    unread: list[int],
    cache: list[Any],
    settings: Settings,
    on_prompt: Callable[[int, int], None] | None = None,
) -> Generator[tuple[int, mx.array, bool], None, None]:
    """Each token, its log-probabilities and whether it was drafted. `cache` holds the prompt up to `unread`.

    Afterwards it holds the reply too, unless there is a draft model.
    """
    options: dict[str, Any] = {
        name: settings.get(name) for name in ("kv_bits", "kv_group_size", "quantized_kv_start")
    }
    options |= {"sampler": writer.sampler, "logits_processors": writer.processors}
    options |= {"max_tokens": writer.task.max_tokens, "prefill_step_size": loaded.memory.demand.step}
    if loaded.draft is not None and not writer.task.prompt.grammar:  # a grammar cannot take tokens back
        yield from speculative_generate_step(
            mx.array(unread),
            loaded.model,
            loaded.draft,
            prompt_cache=cache,
            num_draft_tokens=settings["num_draft_tokens"],
            **options,
        )
        return
    own = cache if loaded.draft is None else cache[: len(loaded.model.layers)]
    steps = generate_step(
        mx.array(unread), loaded.model, prompt_cache=own, prompt_progress_callback=on_prompt, **options
    )
    yield from ((token, logprobs, False) for token, logprobs in steps)


def decode(
    loaded: Loaded, task: Task, settings: Settings, transcript: Transcript, cache: list[Any], known: int = 0
) -> Reply:
    """Write a reply into `transcript`. `cache` holds the first `known` tokens of the prompt."""
    writer, unread, drafted = ReplyWriter(loaded.tokenizer, task), task.prompt.tokens[known:], 0
    experts, times = loaded.memory.experts, [time.perf_counter()]
    traffic = [experts.traffic()] if experts else []
    with loaded.running(), closing(token_steps(loaded, writer, unread, cache, settings)) as steps:
        for token, logprobs, was_drafted in steps:
            times.append(time.perf_counter())
            traffic += [experts.traffic()] if experts and not writer.tokens else []
            drafted += was_drafted
            transcript.add(writer.add(token, logprobs))
            if writer.has_ended:
                break
    hit_rate = reads = None
    if experts:
        now = experts.traffic()
        then = traffic[-1] if now.tokens > traffic[-1].tokens else traffic[0]
        hit_rate = 1 - (now.missed - then.missed) / (now.needed - then.needed)
        reads = (now.nbytes - then.nbytes) // (now.tokens - then.tokens)
    return Reply(
        transcript.text,
        tuple(writer.tokens),
        transcript.finish_reason,
        (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else 1 / (times[1] - times[0]),
        len(unread),
        len(unread) / (times[1] - times[0]),
        mx.get_peak_memory(),
        drafted,
        transcript.reasoning,
        hit_rate,
        reads,
    )
