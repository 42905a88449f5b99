"""A model's answers to the tasks that have it write."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_sampler

from mlxq.device.inference import prepare
from mlxq.device.kernels import generating
from mlxq.runtime.loading import is_batchable

_BATCH = 16


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    max_tokens: int
    stops: Sequence[str]
    sampling: Mapping[str, Any]
    """Arguments of mlx-lm's `make_sampler`."""


def _batched(model: nn.Module, prompts: Sequence[Prompt], ended: set[int]) -> Iterator[tuple[int, int]]:
    """Yield the index of a prompt and its next token, until that index is in `ended`."""
    with closing(BatchGenerator(model, completion_batch_size=_BATCH, prefill_batch_size=4)) as batch:
        samplers = [make_sampler(**prompt.sampling) for prompt in prompts]
        ids = batch.insert([p.tokens for p in prompts], [p.max_tokens for p in prompts], samplers=samplers)
        index = {uid: i for i, uid in enumerate(ids)}
        while responses := batch.next_generated():
            yield from ((index[response.uid], response.token) for response in responses)
            if stopped := [r.uid for r in responses if index[r.uid] in ended and not r.finish_reason]:
                batch.remove(stopped)


def _singly(model: nn.Module, prompts: Sequence[Prompt], ended: set[int]) -> Iterator[tuple[int, int]]:
    """As `_batched`, one prompt at a time, for a model whose caches mlx-lm cannot batch."""
    for i, prompt in enumerate(prompts):
        sampler = make_sampler(**prompt.sampling)
        for token, _ in generate_step(
            mx.array(prompt.tokens), model, max_tokens=prompt.max_tokens, sampler=sampler
        ):
            yield i, token
            if i in ended:
                break


def complete(
    model: nn.Module, tokenizer: Any, prompts: Sequence[Prompt], progress: Callable[[float], None]
) -> list[str]:
    """Each prompt's answer, up to its first stop. This brings the whole of a lazy model into memory.

    `progress` is called with the share of the answers that is done.
    """
    prepare(model)
    mx.random.seed(0)
    steps = _batched if is_batchable(model) else _singly
    answers: list[list[int]] = [[] for _ in prompts]
    ended: set[int] = set()
    with generating():
        for i, token in steps(model, prompts, ended):
            answer, stops = answers[i], prompts[i].stops
            if not (over := token in tokenizer.eos_token_ids):
                answer.append(token)
                # A token has at least one byte.
                tail = tokenizer.decode(answer[-1 - max((len(s.encode()) for s in stops), default=0) :])
                over = len(answer) == prompts[i].max_tokens or any(stop in tail for stop in stops)
            if over:
                ended.add(i)
                progress(len(ended) / len(prompts))
    texts = [tokenizer.decode(answer) for answer in answers]
    return [
        text[: min((text.index(stop) for stop in prompt.stops if stop in text), default=None)]
        for text, prompt in zip(texts, prompts, strict=True)
    ]
