"""What every dialect is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mlxq.errors import MlxqError
from mlxq.grid import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES
from mlxq.recipe import values

AS_IS = 16
"""The `bits` that leave a module unquantized."""
UNTIED_HEAD = "untied_head"
"""In a key: the role `head`, but not an embedding that is tied to it."""
MODES = ("affine", *FLOAT_MODES)
METHODS = ("rtn", "calibrated", "tuned", "distilled", "auto")
"""Each is a module of `mlxq.methods` whose `METHOD` is a `Method`. A later one builds on those before it."""
DEFAULT_METHOD = "calibrated"
TUNING = ("iters", "lr", "minmax_lr", "nsamples")


@dataclass(frozen=True)
class RuleSettings:
    """What a rule asks for. None is a field that was left out."""

    bits: int | None = None
    group_size: int | None = None
    mode: str | None = None
    symmetric: bool = False
    lossless: bool = False
    group_may_shrink: bool = False
    """The tool that wrote the rule accepts any width, so a group that does not divide one is no error."""
    max_group_size: int | None = None
    """In place of `group_size`: the largest group up to this that divides the width."""

    def __str__(self) -> str:
        if self.bits == AS_IS:
            return "as is"
        group = self.group_size or self.max_group_size
        words = [
            self.mode if self.mode in FLOAT_MODES else self.bits and f"{self.bits}-bit",
            self.mode not in FLOAT_MODES and group and f"g{group}",
            self.symmetric and "symmetric",
            self.lossless and "lossless",
        ]
        return " ".join(word for word in words if word)


@dataclass(frozen=True)
class Rule:
    key: str
    settings: RuleSettings
    optional: bool = False
    kind: Literal["key", "tensor", "scope", "regex"] = "key"
    """`key`: a path, pattern or role. `tensor`: a name that may be one that MLX does not quantize.
    `scope`: every linear layer under a prefix. `regex`: a module's name, or else a regex inside the scope."""
    place: str = field(default="", compare=False)
    """The file and line, for messages."""


@dataclass(frozen=True)
class Recipe:
    name: str
    """The file's base name or the bundled name, never a folder."""
    rules: tuple[Rule, ...]
    dialect: Literal["mlxq", "auto-round", "saliency", "mlx-config"] = "mlxq"
    description: str | None = None
    model: str | None = None
    revision: str | None = None
    method: str | None = None
    tuning: dict[str, Any] = field(default_factory=dict)
    calibration: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What was assumed in reading it. A plan's notes start with these."""
    distillation: dict[str, Any] = field(default_factory=dict)


def read_settings(given: Mapping[str, Any], what: str) -> RuleSettings:
    """Settings from fields under mlxq's names, checked against what MLX can store."""
    bits, group, largest = (
        values.integer(given[name], f"{what}: {name}") if name in given else None
        for name in ("bits", "group_size", "max_group_size")
    )
    symmetric, lossless = (
        values.flag(given.get(name, False), f"{what}: {name}") for name in ("symmetric", "lossless")
    )
    mode = values.choice(given["mode"], MODES, f"{what}: mode") if "mode" in given else None

    if largest is not None and (largest not in AFFINE_GROUPS or group or lossless or mode in FLOAT_MODES):
        raise MlxqError(
            f"{what}: max_group_size must be one of {', '.join(map(str, AFFINE_GROUPS))}, in a rule that has "
            "no group_size, lossless or floating-point mode."
        )
    if mode in FLOAT_MODES:
        fixed_bits, fixed_group = FLOAT_MODES[mode]
        if bits not in (None, fixed_bits) or group not in (None, fixed_group) or symmetric:
            raise MlxqError(
                f"{what}: {mode} is always {fixed_bits} bits in groups of {fixed_group}. "
                "Leave out bits, group_size and symmetric, or use the affine mode."
            )
        return RuleSettings(fixed_bits, fixed_group, mode, lossless=lossless)
    if bits == AS_IS:
        return RuleSettings(AS_IS)
    if bits is None and not lossless:
        raise MlxqError(f'{what} has no bits. Add them, as in {{"bits": 4}}.')
    if bits is not None and bits not in AFFINE_BITS:
        raise MlxqError(
            f"{what}: MLX has no {bits}-bit format. "
            f"Choose from {', '.join(map(str, AFFINE_BITS))}, or {AS_IS} to leave the module as it is."
        )
    if group is not None and group not in AFFINE_GROUPS:
        raise MlxqError(
            f"{what}: MLX has no affine group_size of {group}. "
            f"Choose from {', '.join(map(str, AFFINE_GROUPS))}."
        )
    return RuleSettings(bits, group, mode, symmetric, lossless, max_group_size=largest)


def read_tuning(given: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Those of the `TUNING` settings that `given` has."""
    tuning: dict[str, Any] = {}
    for name in TUNING:
        if name in given:
            read = values.integer if name in ("iters", "nsamples") else values.number
            tuning[name] = read(given[name], f"{what}: {name}")
            if tuning[name] < (name == "nsamples"):
                raise MlxqError(f"{what}: {name} is {tuning[name]}. Give a positive number.")
    return tuning
