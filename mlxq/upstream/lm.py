"""The private names of mlx-lm that mlxq relies on."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils

decode_floats, encode_floats = utils._decode_tagged_floats, utils._encode_tagged_floats
"""Between a config and its JSON, in which transformers writes infinity and NaN as tagged objects."""


def model_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """The `Model` and `ModelArgs` of a config. Raises ValueError for a type that mlx-lm lacks."""
    return utils._get_classes(config)


def wrapped_tokenizer(folder: Path, stops: Any, defaults: dict[str, Any], trust_remote_code: bool) -> Any:
    """The folder's tokenizer as `mlx_lm.load` gives it, with `stops` as its end tokens.

    `defaults` are settings for where neither the folder nor mlx-lm has any.
    """
    # mlx-lm imports the stated type's module for these, and its `olmo`, which mlxq never runs, exits.
    with suppress(SystemExit), redirect_stdout(None):
        defaults = defaults | (utils._tokenizer_defaults(folder) or {})
    # mlxq cuts text into windows itself, so transformers' warning of a long text would be false.
    settings = {"trust_remote_code": trust_remote_code, "model_max_length": sys.maxsize}
    return utils._load_tokenizer(folder, settings, eos_token_ids=stops, defaults=defaults)


def inner_tokenizer(wrapper: Any) -> Any:
    """transformers' own tokenizer."""
    return wrapper._tokenizer


def set_yarn_periods(rope: Any, periods: mx.array) -> None:
    """Give a `YarnRoPE` other periods: the inverses of its frequencies."""
    rope._freqs = periods


def empty_cache(cache: Any) -> None:
    """Empty a layer's KV cache in place, whether plain, rotating or quantized."""
    cache.keys = cache.values = None
    cache.offset = cache._idx = 0
