"""The options of decoding, under mlx-lm's names. Plain data, so that `--help` needs no MLX."""

import math
import os
from typing import TypedDict

from mlxq.errors import MlxqError
from mlxq.wording import argument

DEFAULT_MODEL = "mlx_model"
API_KEY_VARIABLE = "MLXQ_API_KEY"


class Settings(TypedDict, total=False):
    max_tokens: int
    """The longest reply; -1 for no limit."""
    temp: float | None
    """0 always takes the likeliest token. For this and the next four, None takes the model's own setting."""
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    kv_bits: int | None
    """Quantize the KV cache, once it holds `quantized_kv_start` tokens."""
    kv_group_size: int
    quantized_kv_start: int
    max_kv_size: int | None
    """Keep only this many tokens in the KV cache."""
    prefill_step_size: int
    adapter_path: str | os.PathLike[str] | None
    """The folder of a fine-tune to apply."""
    draft_model: str | os.PathLike[str] | None
    """A small model of the same family, for speculative decoding."""
    num_draft_tokens: int
    max_memory: int | str | None
    """All that the process may hold. Experts that do not fit stay on disk."""


TEXT_ON_ONE_RANK = ("adapter_path", "draft_model", "max_memory")
"""The settings that work neither with images nor under `mlx.launch`."""


DEFAULTS = Settings(
    max_tokens=256,
    temp=None,
    top_p=None,
    top_k=None,
    min_p=None,
    repetition_penalty=None,
    seed=None,
    kv_bits=None,
    kv_group_size=64,
    quantized_kv_start=5000,
    max_kv_size=None,
    prefill_step_size=2048,
    adapter_path=None,
    draft_model=None,
    num_draft_tokens=3,
    max_memory=None,
)


def completed(given: Settings) -> Settings:
    """`given` with the defaults, checked before any model is loaded."""
    if unknown := sorted(set(given) - set(DEFAULTS)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    s: Settings = {**DEFAULTS, **given}
    penalty, seed, window = s["repetition_penalty"], s["seed"], s["max_kv_size"]
    for name, valid, expected in (
        ("max_tokens", s["max_tokens"] > 0 or s["max_tokens"] == -1, "1 or more, or -1 for no limit"),
        ("temp", 0 <= (s["temp"] or 0) < math.inf, "0 or more"),
        ("top_p", 0 <= (s["top_p"] or 0) <= 1, "0 to 1"),
        ("top_k", (s["top_k"] or 0) >= 0, "0 or more"),
        ("min_p", 0 <= (s["min_p"] or 0) <= 1, "0 to 1"),
        ("repetition_penalty", penalty is None or 0 < penalty < math.inf, "more than 0"),
        ("seed", seed is None or 0 <= seed < 2**64, "0 to 2**64 - 1"),
        ("kv_bits", s["kv_bits"] in (None, 2, 3, 4, 5, 6, 8), "2, 3, 4, 5, 6 or 8"),
        ("kv_group_size", s["kv_group_size"] in (32, 64, 128), "32, 64 or 128"),
        ("quantized_kv_start", s["quantized_kv_start"] >= 0, "0 or more"),
        ("max_kv_size", window is None or window > 4, "5 or more, since the first 4 tokens always stay"),
        ("prefill_step_size", s["prefill_step_size"] > 0, "1 or more"),
        ("num_draft_tokens", s["num_draft_tokens"] > 0, "1 or more"),
    ):
        if not valid:
            raise MlxqError(f"{argument(name)} cannot be {s.get(name)}. Give {expected}.")
    if window and s["kv_bits"]:
        raise MlxqError(
            "mlx-lm cannot quantize a KV cache of limited size. "
            f"Give {argument('kv_bits')} or {argument('max_kv_size')}."
        )
    if window and s["draft_model"]:
        raise MlxqError(
            "Drafted tokens cannot be taken back from a KV cache of limited size. "
            f"Give {argument('draft_model')} or {argument('max_kv_size')}."
        )
    return s
