"""A config.json as transformers understands it, written in the keys that mlx-lm reads."""

import copy
import dataclasses
import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxq.source.architecture import Builder, module_name
from mlxq.source.facts import Config, text_config
from mlxq.source.translation.spellings import FILLING, OVERRIDING, required_value

Fields = Mapping[str, Field[Any]]

TIE = "tie_word_embeddings"

_SAME_MODEL = {"ministral": "mistral", "youtu": "youtu_llm", "gemma4_unified_text": "gemma4_text"}


def _partial_rope(config: Config) -> Config | None:
    """GLM's rotation of a part of each head, as proportional RoPE. None if it rotates all, or is scaled."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    if (part := rope.get("partial_rotary_factor", 0.5)) == 1 or rope.get("rope_type", "default") != "default":
        return None
    theta = rope.get("rope_theta", 10000.0) ** (1 / part)
    return {"rope_type": "proportional", "partial_rotary_factor": part, "rope_theta": theta}


def retyped(config: Config) -> Config:
    """The config under the model type by which mlx-lm runs it."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or config.get("model_file"):
        return config
    if kind == "olmo" and "hidden_size" in config:
        # mlx-lm's olmo is the format from before transformers had the model. It is StableLM with fixed norms.
        return config | {"model_type": "stablelm"}
    if kind == "glm" and (rope := _partial_rope(config)):
        # mlx-lm's glm rotates whole heads. Its llama can rotate a part, with the whole head's frequencies.
        return config | {"model_type": "llama", "rope_traditional": True, "rope_parameters": rope}
    if kind == "bailing_hybrid" and "linear_conv_kernel_dim" in config:
        return config | {"architectures": ["BailingMoeV3ForCausalLM"]}
    if kind in _SAME_MODEL:
        return config | {"model_type": _SAME_MODEL[kind]}
    whole = kind.removesuffix("_text")
    lacks_experts = (
        kind == "llama4_text" and config.get("moe_layers") != [] and config.get("num_local_experts")
    )
    if whole != kind and module_name(whole) and (lacks_experts or not module_name(kind)):
        outer = {key: config[key] for key in ("eos_token_id", "dtype") if key in config}
        return outer | {"model_type": whole, "text_config": config}
    return config


@dataclass(frozen=True)
class Resolved:
    """The language model's settings with transformers' defaults filled in."""

    values: Config
    aliases: Mapping[str, str]
    """Other names of keys in `values`."""
    defaults: Config
    """The settings that transformers' model reads, each with its default."""
    tied: bool
    code: Path
    """The folder of transformers' code for the model."""

    def reads(self, key: str) -> bool:
        """Whether transformers' model uses a setting. Its source tells, without an import of PyTorch."""
        names = "|".join([key, *(alias for alias, name in self.aliases.items() if name == key)])
        sources = [file.read_text() for file in self.code.glob("modeling_*.py")]
        return key in self.defaults and any(re.search(names, source) for source in sources)


def resolve(config: Config) -> Resolved | None:
    """Returns None for a type that transformers lacks, and raises what it raises for a bad config."""
    from transformers import CONFIG_MAPPING

    if (kind := config["model_type"]) not in CONFIG_MAPPING:
        return None
    config_class = CONFIG_MAPPING[kind]
    towers = {key for key in config_class.sub_configs if key.startswith(("vision", "audio"))}
    given = copy.deepcopy({key: value for key, value in config.items() if key not in towers})
    if "text_config" in config_class.sub_configs and "text_config" not in given:
        given["text_config"] = {
            key: copy.deepcopy(value) for key, value in given.items() if key != "model_type"
        }
    whole = config_class.from_dict(given)
    text = whole.get_text_config()
    if not hasattr(text, "vocab_size"):  # such as pixtral, which to transformers is only a tower
        return None
    defaults = {
        field.name: field.default for field in dataclasses.fields(text) if field.default is not MISSING
    }
    tied = getattr(whole, TIE, getattr(text, TIE, False))
    return Resolved(
        text.to_dict(), text.attribute_map, defaults, bool(tied), Path(inspect.getfile(type(text))).parent
    )


def fields_read(build: Builder, config: Config) -> Fields:
    """The keys that mlx-lm reads for the language model."""
    if not dataclasses.is_dataclass(build.args_class):
        return {}
    classes = [build.args_class]
    if "text_config" in build.args_class.__dataclass_fields__:
        homes = [sys.modules.get(kind.__module__) for kind in build.model_class.__mro__]
        names = [value for home in homes if home for value in vars(home).values()]
        modules = [m for m in names if isinstance(m, ModuleType) and hasattr(m, "ModelArgs")]
        inner = module_name(str(text_config(config).get("model_type")))
        classes = [m.ModelArgs for m in [m for m in modules if m.__name__ == inner] or modules]
        classes += [kind for kind in names if isinstance(kind, type) and "Vision" not in kind.__name__]
    found = (
        field for kind in classes if dataclasses.is_dataclass(kind) for field in dataclasses.fields(kind)
    )
    return {field.name: field for field in found if field.name not in ("model_type", "text_config")}


class _Watched(dict[str, Any]):
    """Records which keys were used."""

    def __init__(self, values: Config) -> None:
        super().__init__(values)
        self.used: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.used.add(key)
        return super().__getitem__(key)


def respell(config: Config, fields: Fields, resolved: Resolved | None) -> tuple[Config, set[str]]:
    """`config` with a value for each key that mlx-lm reads, and the keys of transformers' that these hold.

    Without `resolved`, an absent key keeps mlx-lm's default. No key of the file is removed.
    """
    config = copy.deepcopy(config)
    text = text_config(config)
    # A wrapper's config may state the tie for its text model.
    tie = {TIE: resolved.tied} if resolved else {TIE: config[TIE]} if TIE in config else {}
    values = _Watched(tie | text | (resolved.values if resolved else {}))
    if text.get("rope_traditional") and "rope_parameters" in text:
        values["rope_parameters"] = text["rope_parameters"]  # as `retyped` wrote them
    aliases = resolved.aliases if resolved else {"num_experts": "num_local_experts"}
    for name, field in fields.items():
        key = name if name in values else aliases.get(name, name)
        required = field.default is MISSING and field.default_factory is MISSING
        values.used.add(key)
        if name in OVERRIDING:
            with suppress(LookupError):
                if (value := OVERRIDING[name](values)) is not None or name in text or required:
                    text[name] = value
                continue
        if text.get(name) is not None:
            continue
        if values.get(key) is not None:
            text[name] = values[key]
        elif resolved and (required or field.default is not None):
            with suppress(LookupError):
                text[name] = FILLING[name](values)
                continue
            with suppress(LookupError):
                text[name] = required_value(field, values) if required else values[key]
    if "vocab_size" in text and (text is config or config["model_type"].startswith("gemma")):
        config["vocab_size"] = text["vocab_size"]  # Gemma's wrappers read it at the top level
    return config, values.used


def with_tie(config: Config, tied: bool) -> Config:
    """The config with the flag in each place where a loader may look for it."""
    config = copy.deepcopy(config)
    config[TIE] = text_config(config)[TIE] = tied
    return config
