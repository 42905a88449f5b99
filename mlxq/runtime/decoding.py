"""From a prompt to a reply, through mlx-lm's generation loop."""

import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.generate import stream_generate
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from mlxq.device.kernels import generating
from mlxq.errors import MlxqError
from mlxq.runtime.loading import Loaded
from mlxq.runtime.settings import Settings
from mlxq.source.opening import OpenedModel
from mlxq.walk.ranks import launched_group
from mlxq.wording import argument, command, summary

OnText = Callable[[str], None]
"""Called with each piece of a reply as it is made."""


@dataclass(frozen=True)
class Reply:
    text: str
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

    def __repr__(self) -> str:
        text = self.text if len(self.text) <= 100 else f"{self.text[:100]}..."
        return f"<Reply {text!r}: {len(self.tokens)} tokens, finish_reason={self.finish_reason!r}>"


def check_text(text: str) -> None:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MlxqError(f"The prompt is not UTF-8 at character {error.start + 1}. Convert it.") from error


def chat_tokens(
    loaded: Loaded | OpenedModel, messages: Sequence[Mapping[str, str]], options: Mapping[str, Any]
) -> list[int]:
    """`messages` through the model's chat template, up to where its reply begins."""
    try:
        text = loaded.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True, **options
        )
    except Exception as error:  # a template may raise anything
        raise MlxqError(
            f"The chat template of {loaded.name} failed: {summary(error)}. "
            f"Try without {argument('system_prompt')}, "
            f"or use {command('generate', ignore_chat_template=True)}."
        ) from error
    return loaded.tokenizer.encode(text, add_special_tokens=False)


def limited(loaded: Loaded | OpenedModel, prompt: int, settings: Settings) -> Settings:
    """The settings for a reply to `prompt` tokens that ends within the context. Refuses a longer prompt."""
    if not (context := loaded.context) or settings["max_kv_size"]:  # a rotating cache forgets instead
        return settings
    if prompt >= context:
        raise MlxqError(
            f"The prompt has {prompt:,} tokens, and the context of {loaded.name} is {context:,}, "
            "reply included. Shorten it."
        )
    wanted = settings["max_tokens"] if settings["max_tokens"] > 0 else context
    return settings | {"max_tokens": min(wanted, context - prompt)}


def seed(settings: Settings) -> None:
    """Ranks that sampled different tokens would each go on with a different text, so they share a seed."""
    value = settings["seed"]
    if value is None and (group := launched_group()):
        value = mx.distributed.all_max(mx.array(secrets.randbits(31)), group=group, stream=mx.cpu).item()
    if value is not None:
        mx.random.seed(value)


def decode(
    loaded: Loaded,
    prompt: list[int],
    settings: Settings,
    on_text: OnText | None,
    cache: list[Any] | None = None,
) -> Reply:
    """Afterwards `cache` holds `prompt` and all of the reply's tokens, unless a draft model is in use."""
    if not prompt:
        raise MlxqError(f"The prompt is empty. Give some text with {argument('prompt')}.")
    # mlx-lm refuses a top_k that leaves out no token.
    top_k = settings["top_k"] if settings["top_k"] < loaded.tokenizer.vocab_size else 0
    steps = stream_generate(
        loaded.model,
        loaded.tokenizer,
        prompt,
        # Speculative decoding does not take -1.
        max_tokens=settings["max_tokens"] if settings["max_tokens"] > 0 else sys.maxsize,
        draft_model=loaded.draft,
        num_draft_tokens=settings["num_draft_tokens"],
        sampler=make_sampler(settings["temp"], settings["top_p"], settings["min_p"], top_k=top_k),
        logits_processors=make_logits_processors(repetition_penalty=settings["repetition_penalty"]),
        prompt_cache=cache,
        max_kv_size=settings["max_kv_size"],
        prefill_step_size=settings["prefill_step_size"],
        kv_bits=settings["kv_bits"],
        kv_group_size=settings["kv_group_size"],
        quantized_kv_start=settings["quantized_kv_start"],
    )
    pieces, tokens, drafted = [], [], 0
    with generating(), closing(steps):
        for step in steps:
            pieces.append(step.text)
            tokens.append(step.token)
            drafted += step.from_draft
            if on_text and step.text:
                on_text(step.text)
    return Reply(
        "".join(pieces),
        tuple(tokens),
        step.finish_reason,
        step.generation_tps,
        step.prompt_tokens,
        step.prompt_tps,
        mx.get_peak_memory(),
        drafted,
    )
