"""Replies about images, through mlx-vlm's generation loop."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import mlx.core as mx

from mlxq.corpus.images import read_image
from mlxq.device.inference import prepare
from mlxq.device.kernels import generating
from mlxq.errors import MlxqError
from mlxq.progress import Progress
from mlxq.replies.calls import Tools
from mlxq.replies.decoding import OnText, Reply, Transcript, seeded
from mlxq.replies.parsers import Parser, chat_parser
from mlxq.replies.prompts import check_text
from mlxq.replies.sampling import default_sampling
from mlxq.runtime.settings import Settings
from mlxq.source.architecture import generation_config, load_tokenizer, read_config
from mlxq.source.location import Location, locate
from mlxq.source.readers.contents import stated_format
from mlxq.upstream import vlm
from mlxq.walk.ranks import launched_group
from mlxq.wording import argument, command, summary

Images = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SHARED_SETTINGS = (
    "max_tokens",
    "prefill_step_size",
    "max_kv_size",
    "kv_bits",
    "kv_group_size",
    "quantized_kv_start",
)
"""Those that mlx-vlm takes under mlx-lm's names."""


def _load(location: Location, trust_remote_code: bool, progress: Progress) -> tuple[Any, Any]:
    """The model with its vision tower, and its processor."""
    config, name = read_config(location.folder), location.name
    blind = MlxqError(
        f"{name} is a text-only model. Leave out {argument('image')}, or give a model with a vision tower: "
        f"{command('quantize')} keeps that unless it is given {argument('text_only', True)}."
    )
    if not config.get("vision_config"):
        raise blind
    vlm.require("Reading images")
    if not vlm.knows(config):
        raise MlxqError(
            f"mlx-vlm does not know the architecture {config.get('model_type')!r} of {name}. "
            f"Upgrade it, or leave out {argument('image')}."
        )
    if (kind := stated_format(location, config)) not in (None, "mlx"):
        raise MlxqError(
            f"{name} is quantized as {kind}, which mlx-vlm may misread. "
            f"Convert it with {command('quantize')}, which keeps its codes and its tower."
        )
    location.fetch(sorted({shard for shard, _ in location.entries().values()}))
    try:
        model = vlm.load_model(location.folder, trust_remote_code)
    except Exception as error:
        raise MlxqError(f"mlx-vlm cannot load {name}: {summary(error)}") from error
    if list(model.children()) == ["language_model"]:  # mlx-vlm disables a tower that has no weights
        raise blind
    try:
        processor = vlm.load_processor(location.folder, config.get("eos_token_id"), trust_remote_code)
    except Exception as error:
        raise MlxqError(
            f"Cannot load the image processor of {name} ({summary(error, 200)}). "
            "Put the source's processor files in its folder."
        ) from error
    prepare(model, progress)
    return model, processor


class ImageConversation:
    """A `Conversation` whose first message comes with images."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        images: Images,
        settings: Settings,
        system_prompt: str | None,
        template_options: Mapping[str, Any],
        *,
        revision: str | None,
        trust_remote_code: bool,
        progress: Progress,
    ) -> None:
        if launched_group():
            raise MlxqError(f"A model that reads images runs on one machine. Leave out {argument('image')}.")
        self._images = [
            read_image(i) for i in ([images] if isinstance(images, str | os.PathLike) else images)
        ]
        location = locate(model, revision)
        self._model, self._processor = _load(location, trust_remote_code, progress)
        self._tokenizer = load_tokenizer(location.folder, trust_remote_code)
        self._sampling = default_sampling(generation_config(location.folder), settings)
        self._random = seeded(settings)
        self._name, self._settings, self._template_options = location.name, settings, template_options
        self._opening = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        self.reset()

    def __repr__(self) -> str:
        return f"<Conversation with {self._name}: {len(self._images)} images, {len(self.messages)} messages>"

    def reset(self) -> None:
        """Forget everything but the system prompt and the images."""
        self.messages = list(self._opening)
        self._cache: Any = None

    def say(self, text: str, *, on_text: OnText | None = None, on_reasoning: OnText | None = None) -> Reply:
        """Add a message and the model's reply. After Ctrl-C the history keeps what was said until then."""
        check_text(text)
        asked = [*self.messages, {"role": "user", "content": text}]
        try:
            prompt = vlm.chat_text(
                self._model, self._processor, asked, len(self._images), self._template_options
            )
        except Exception as error:  # a template may raise anything
            raise MlxqError(f"The chat template of {self._name} failed: {summary(error)}.") from error
        transcript = Transcript(on_text, on_reasoning)
        try:
            return self.complete(prompt, transcript, chat_parser(self._tokenizer, prompt, Tools()))
        finally:
            if transcript.text:
                self.messages = [*asked, transcript.message()]

    def complete(self, prompt: str, transcript: Transcript, parser: Parser) -> Reply:
        """Continue `prompt`, which holds the model's own mark for each image."""
        from mlx_vlm import PromptCacheState, stream_generate

        # An interruption can leave the layers at different lengths, so only a finished turn is trusted.
        cache, self._cache = self._cache or PromptCacheState(), None
        settings = {name: value for name, value in self._settings.items() if name in _SHARED_SETTINGS}
        steps = stream_generate(
            self._model,
            self._processor,
            prompt,
            self._images,
            sampler=self._sampling.sampler(self._random, ()),
            logits_processors=self._sampling.processors((), None),
            prompt_cache_state=cache,
            **settings,
        )
        with generating(), closing(steps):
            try:
                for step in steps:
                    transcript.add(parser.feed(step.text))
                transcript.add(parser.finish(step.finish_reason == "stop"))
            except ValueError as error:
                raise MlxqError(
                    f"mlx-vlm cannot read these images with this prompt: {summary(error)}. "
                    "Try other images, and leave the model's image marks to its chat template."
                ) from error
        self._cache = cache
        return Reply(
            transcript.text,
            tuple(step.token_ids),
            step.finish_reason,
            step.generation_tps,
            step.prompt_tokens - step.cached_tokens,
            step.prompt_tps,
            mx.get_peak_memory(),
            reasoning=transcript.reasoning,
        )
