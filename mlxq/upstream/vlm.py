"""Models built by mlx-vlm, the extra `vision`, and configs in the spelling that it reads."""

import copy
import importlib.util
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU

from mlxq.errors import MlxqError

Config = dict[str, Any]

INSTALL = 'pip install "mlxq[vision]"'
SECTIONS = {"vision": "vision_config", "audio": "audio_config"}
"""The config section of each kind of tower."""

_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


def installed() -> bool:
    return importlib.util.find_spec("mlx_vlm") is not None


def require(purpose: str) -> None:
    if not installed():
        raise MlxqError(f"{purpose} needs mlx-vlm. Install it: {INSTALL}")


def has_tower(config: Mapping[str, Any]) -> bool:
    return any(config.get(section) for section in SECTIONS.values())


@contextmanager
def quiet() -> Iterator[None]:
    """mlx-vlm logs to the root logger what it also raises, and adds a handler there in doing so."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


def respelled(config: Config) -> Config:
    """A multimodal config with its settings also where mlx-vlm looks, which is where transformers 4 did."""
    config = copy.deepcopy(config)
    kind, text, vision = (config.get(key) for key in ("model_type", "text_config", "vision_config"))
    if not (isinstance(text, dict) and isinstance(vision, dict)):
        return config
    rope = text.get("rope_parameters") or {}
    for section in (text, vision):
        if "rope_theta" in (section.get("rope_parameters") or {}):
            section.setdefault("rope_theta", section["rope_parameters"]["rope_theta"])
    if kind == "gemma3":
        vision["vision_use_head"] = False
        if "mm_tokens_per_image" in config:
            text["mm_tokens_per_image"] = config["mm_tokens_per_image"]
        if theta := text.get("rope_theta"):
            text["rope_global_base_freq"] = theta
    if kind in _QWEN_VL:
        vision["model_type"] = kind
        if "mrope_section" in rope and "mrope_section" not in (text.get("rope_scaling") or {}):
            scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
            text["rope_scaling"] = scaling | {"type": rope.get("rope_type", "default")}
    if kind in _QWEN_VL[:2]:
        # mlx-vlm reads the text settings of these two from the top level alone.
        own = ("model_type", "architectures", "eos_token_id")
        config |= {key: value for key, value in text.items() if key not in own or key not in config}
    return config


def _package(config: Config) -> Any:
    from mlx_vlm.utils import get_model_and_args

    with quiet():
        return get_model_and_args(config)[0]


def knows(config: Config) -> bool:
    """Whether mlx-vlm is installed and has the architecture."""
    try:
        if not installed():
            return False
        package = _package(config)
        return hasattr(package, "LanguageModel") or "self.language_model" in inspect.getsource(package.Model)
    except (ValueError, KeyError, AttributeError):
        return False


class Architecture:
    """A new mlx-vlm model, whose random weights are never computed, and what its loader does to tensors."""

    def __init__(self, config: Config) -> None:
        from mlx_vlm import utils

        self._package = package = _package(config)
        config = {"vision_config": {}, "audio_config": {}} | respelled(config)
        config.setdefault("text_config", config.pop("llm_config", {}))
        sections = ["text", "vision", "perceiver", "projector", "audio"]
        settings = package.ModelConfig.from_dict(config)
        self._settings = utils.update_module_configs(settings, package, config, sections)
        self.model: nn.Module = package.Model(self._settings)
        self.model.eval()

    def sanitize(self, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        from mlx_vlm.utils import sanitize_weights

        weights = sanitize_weights(self.model, dict(tensors))
        for name, section in (("Vision", "vision"), ("Language", "text"), ("Audio", "audio")):
            part = getattr(self._package, f"{name}Model", None)
            if part and hasattr(self._settings, f"{section}_config"):
                weights = sanitize_weights(part, weights, getattr(self._settings, f"{section}_config"))
        return weights


def _plain_switch_layers(model: nn.Module) -> None:
    """Have mlx-vlm's MoE blocks sum their experts' outputs themselves, as they do for foreign layers.

    Calibration and experts on disk need a layer that takes rows and indices, and no more.
    """
    from mlx_vlm.models import switch_layers

    for block in model.modules():
        if isinstance(block, switch_layers.MoE) and type(block.switch_mlp) is switch_layers.SwitchGLU:
            object.__setattr__(block.switch_mlp, "__class__", SwitchGLU)


class TextModel(nn.Module):
    """The language model of an mlx-vlm architecture, with the interface of an mlx-lm model."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        whole = Architecture(config)
        self.model_type = config["model_type"]
        self.language_model = whole.model.language_model
        _plain_switch_layers(self.language_model)
        self.sanitize = partial(_language_weights, whole)
        if hasattr(self.language_model, "make_cache"):
            self.make_cache = self.language_model.make_cache

    @property
    def layers(self) -> list[nn.Module]:
        return self.language_model.layers

    def __call__(self, tokens: mx.array, cache: Any = None) -> mx.array:
        return self.language_model(tokens, cache=cache).logits


class TextArguments:
    """Stands where mlx-lm expects a `ModelArgs`: `TextModel` takes the config as it is."""

    from_dict: Any = staticmethod(dict)


def _language_weights(whole: Architecture, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
    return {n: w for n, w in whole.sanitize(tensors).items() if n.startswith("language_model.")}


def load_model(folder: Path, trust_remote_code: bool = False) -> nn.Module:
    """The folder as stock mlx-vlm loads it, lazily. Raises whatever mlx-vlm does."""
    from mlx_vlm import utils

    with quiet():
        return utils.load_model(folder, lazy=True, trust_remote_code=trust_remote_code)


def load_processor(folder: Path, stops: Any, trust_remote_code: bool = False) -> Any:
    """The folder's processor, as `mlx_vlm.load` makes it. Build the model first: that registers its own."""
    from mlx_vlm import utils

    with quiet():
        processor = utils.load_processor(folder, eos_token_ids=stops, trust_remote_code=trust_remote_code)
        if (own := utils.load_image_processor(folder)) is not None:
            processor.image_processor = own
    return processor


def chat_text(
    model: nn.Module,
    processor: Any,
    messages: Sequence[Mapping[str, Any]],
    images: int,
    options: Mapping[str, Any],
) -> str:
    """`messages` through the chat template, with the marks of `images` images in the user's first one."""
    from mlx_vlm import apply_chat_template

    shown = [dict(message) for message in messages]
    first = next(message for message in shown if message["role"] == "user")
    first["content"] = [*[{"type": "image"}] * images, {"type": "text", "text": first["content"]}]
    return cast(str, apply_chat_template(processor, model.config, shown, num_images=images, **options))


def image_inputs(model: nn.Module, processor: Any, image: Any, question: str) -> dict[str, Any]:
    """The model's inputs for a chat that opens with an image and a question, as generation makes them."""
    from mlx_vlm import utils

    text = chat_text(model, processor, [{"role": "user", "content": question}], 1, {})
    inputs = utils.prepare_inputs(
        processor,
        [image],
        prompts=text,
        image_token_index=getattr(model.config, "image_token_index", None),
        add_special_tokens=utils.should_add_special_tokens(model.config.model_type, processor),
    )
    return dict(inputs)
