"""The config.json of an output folder, and what other loaders need of it."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from mlxq.grid import Grid
from mlxq.layout import Layout, ModuleInfo
from mlxq.source.architecture import needs_vlm
from mlxq.source.facts import Config
from mlxq.source.parts import MTP_COUNTS
from mlxq.source.side_files import without_local_paths
from mlxq.upstream import vlm

_TOWERS = {"vision_config": r"vis(ion|ual)|image|vit|vpm", "audio_config": r"audio"}
"""Config sections, and what the names of their tensors hold."""

_MTP_BLOCK = "mtplx_mtp_quantization"
"""Where MTPLX and mlx-vlm read the settings of a quantized MTP head."""


def _block(modules: list[ModuleInfo], grids: Mapping[str, Grid]) -> Config:
    """The config's `quantization`: the commonest settings, and an entry for each module."""
    weights: Counter[Grid] = Counter()
    entries: Config = {}
    for module in modules:
        weights[grid := grids[module.path]] += module.size
        entries |= {path: grid.entry() for path in (module.path, module.alias) if path}
    return weights.most_common(1)[0][0].entry() | entries


def _hide_scaling(config: Config) -> None:
    """Keep transformers, which reads config.json to choose a tokenizer, from a scaled RoPE that it fails on.

    It fails where the top level has one and its class for the type has none. It goes by `rope_type`, and
    mlx-lm and mlx-vlm by `type`.
    """
    scaling = config.get("rope_scaling") or {}
    has_no_rope = "text_config" in config or config["model_type"] == "youtu_llm"
    if has_no_rope and config.get("rope_theta") and scaling.get("type") in ("yarn", "llama3", "longrope"):
        config["rope_scaling"] = scaling | {"rope_type": "default"}


def output_config(source: Config, layout: Layout, grids: Mapping[str, Grid]) -> Config:
    """The source's config with the quantization, less its claims to parts that the folder does not hold."""
    roles = {part.role for part in (*layout.modules, *layout.others)}  # type: ignore[attr-defined]
    for_vlm = roles & vlm.SECTIONS.keys() or needs_vlm(source)
    config = vlm.respelled(source) if for_vlm else copy.deepcopy(source)
    config = without_local_paths(config)
    config.pop("_name_or_path", None)
    _hide_scaling(config)
    names = [module.path for module in layout.modules] + [tensor.name for tensor in layout.others]
    for role, section in vlm.SECTIONS.items():
        # mlx-vlm builds a model from every section, and then disables the towers that have no weights.
        if role not in roles and not needs_vlm(config) and not _mentions(names, section):
            config.pop(section, None)
    if "mtp" not in roles and not any(re.search("mtp|nextn", name) for name in names):
        for part in (config, config.get("text_config") or {}):
            part.update({key: 0 for key in MTP_COUNTS if part.get(key)})
    quantized = [module for module in layout.modules if module.path in grids]
    if quantized:
        config["quantization"] = config["quantization_config"] = _block(quantized, grids)
    config.pop(_MTP_BLOCK, None)
    if heads := [module for module in quantized if module.role == "mtp"]:
        config[_MTP_BLOCK] = _block(heads, grids) | {"prequantized": True, "policy": "all"}
    return config


def _mentions(names: Iterable[str], section: str) -> bool:
    return any(re.search(_TOWERS[section], name) for name in names)


def is_entry(entry: object) -> bool:
    """Whether this is a module's full entry, with nothing else in it."""
    kinds = {key: type(value) for key, value in entry.items()} if isinstance(entry, dict) else None
    return kinds == {"group_size": int, "bits": int, "mode": str}


def portability_findings(config: Config, names: set[str]) -> Iterator[str]:
    """What in `config` would break a loader other than mlx-lm, given the stored tensors' names."""
    quantized = {name.removesuffix(".scales") for name in names if name.endswith(".scales")}
    for section in _TOWERS:
        if config.get(section) and not _mentions(names, section) and not needs_vlm(config):
            yield f"config.json has {section}, but the folder holds no such tower"
    block = config.get("quantization")
    if not isinstance(block, dict):
        if quantized:
            yield "config.json has no quantization block"
        return
    fields = set(Grid(4).entry())
    if config.get("quantization_config") != block:
        yield "config.json: quantization_config does not mirror quantization"
    if missing := sorted(field for field in fields if block.get(field) is None):
        yield f"config.json: quantization lacks {', '.join(missing)}"
    # mlx-vlm may know a module under another prefix.
    leaves = {path.rpartition(".")[2] for path in quantized} if vlm.has_tower(config) else set()
    for key in sorted(set(block) - fields - quantized):
        if not (is_entry(block[key]) and key.rpartition(".")[2] in leaves):
            yield f"config.json: quantization holds {key}, which is not a quantized module"
    for path in sorted(quantized):
        if not is_entry(block.get(path)):
            yield f"config.json: {path} needs an entry of exactly group_size, bits and mode"
