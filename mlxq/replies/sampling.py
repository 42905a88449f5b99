"""How each token of a reply is chosen from the model's logits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import mlx.core as mx
from mlx_lm import sample_utils

from mlxq.progress import notice
from mlxq.runtime.settings import Settings

Processor = Callable[[mx.array, mx.array], mx.array]
"""From some tokens and the logits [1, V] that follow them, to other logits."""

LARGEST = 10_000
"""A bias or penalty that decides any choice of token, and that float16 still holds."""

_OWN_SETTINGS = {
    "temperature": ("temp", LARGEST),
    "top_p": ("top_p", 1),
    "top_k": ("top_k", math.inf),
    "min_p": ("min_p", 1),
    "repetition_penalty": ("repetition_penalty", LARGEST),
}
"""By key of generation_config.json: its field of `Sampling`, and its largest value."""

RECENT_TOKENS = 20
"""Those that a repetition penalty of the user's looks at, as in mlx-lm."""


@dataclass(frozen=True)
class Sampling:
    """A context size of 0 stands for all tokens: of the reply, or for repetition of the prompt too."""

    temp: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    repetition_penalty: float = 1.0
    repetition_context_size: int = 0
    presence_penalty: float = 0.0
    presence_context_size: int = 0
    frequency_penalty: float = 0.0
    frequency_context_size: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def changed(self, given: Mapping[str, Any]) -> "Sampling":
        """With those of the `given` values that are fields, and are not None."""
        own = {name: value for name, value in given.items() if name in vars(self) and value is not None}
        recent: dict[str, Any] = (
            {"repetition_context_size": RECENT_TOKENS} if "repetition_penalty" in own else {}
        )
        return replace(self, **recent | own)

    def sampler(self, random: Random, stops: Sequence[int]) -> Callable[[mx.array], mx.array]:
        """From log-probabilities [1, V] to a token [1]. The filters apply in transformers' order."""
        if self.temp < 1 / LARGEST or self.top_k == 1:
            return sample_utils.greedy_sampler

        def sample(logprobs: mx.array) -> mx.array:
            x, tokens = (logprobs - logprobs.max(-1, keepdims=True)).astype(mx.float32) / self.temp, None
            if random.random() < self.xtc_probability:
                x = sample_utils.apply_xtc(x, 1.0, self.xtc_threshold, list(stops))
            if 0 < self.top_k < x.shape[-1]:
                tokens = mx.argpartition(-x, self.top_k - 1, -1)[..., : self.top_k]
                x = mx.take_along_axis(x, tokens, -1)
            x = sample_utils.apply_top_p(x, self.top_p) if 0 < self.top_p < 1 else x
            x = sample_utils.apply_min_p(x, self.min_p) if self.min_p else x
            # With a key of its own, a reply does not depend on the others in its batch.
            choice = mx.random.categorical(x, key=mx.random.key(random.getrandbits(63)))
            return choice if tokens is None else mx.take_along_axis(tokens, choice[..., None], -1)[..., 0]

        return sample

    def processors(self, prompt: Sequence[int], last: Processor | None) -> list[Processor]:
        """For mlx-lm. The penalties and `last` are given the reply so far, whatever a cache held."""
        steps = sample_utils.make_logits_processors(
            logit_bias=dict(self.logit_bias),
            presence_penalty=self.presence_penalty,
            presence_context_size=self.presence_context_size,
            frequency_penalty=self.frequency_penalty,
            frequency_context_size=self.frequency_context_size,
        )
        if self.repetition_penalty not in (0, 1):
            penalize = sample_utils.make_repetition_penalty(
                self.repetition_penalty, self.repetition_context_size
            )
            before = mx.array(prompt, mx.uint32)
            steps.append(lambda reply, x: penalize(mx.concatenate([before, reply.astype(mx.uint32)]), x))
        steps += [last] if last else []
        starts: list[int] = []

        def process(tokens: mx.array, logits: mx.array) -> mx.array:
            starts[:] = starts or [len(tokens)]
            for step in steps:
                logits = step(tokens[starts[0] :], logits)
            return logits

        return [process] if steps else []


def default_sampling(generation: Mapping[str, Any], settings: Settings) -> Sampling:
    """The settings of a model's generation_config.json, and over them the user's."""
    own: dict[str, Any] = {"temp": 1.0} if generation.get("do_sample") else {}
    for key, (name, largest) in _OWN_SETTINGS.items():
        value: Any = generation.get(key)
        if type(value) in (int, float) and -1 <= value <= largest:
            own[name] = max(0, int(value) if name == "top_k" else value)
        elif value is not None:
            notice(f"Ignoring {key} in generation_config.json, which cannot be {value!r}.")
    if generation.get("do_sample") is False:
        own["temp"] = 0.0
    return Sampling(**own).changed(settings)
