"""The config.json of an output folder, and what other loaders need of it."""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from mlxq.checkpoint.architecture import Config
from mlxq.grid import Grid
from mlxq.layout import Layout

_TOWERS = {"vision_config": r"vis(ion|ual)", "audio_config": r"audio"}
"""Config sections, and what the names of their tensors hold."""

_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")


def output_config(source: Config, layout: Layout, grids: Mapping[str, Grid]) -> Config:
    """The source's config with the quantization, less its claims to parts that mlx-lm does not load."""
    config = copy.deepcopy(source)
    config.pop("_name_or_path", None)
    names = [module.path for module in layout.modules] + [tensor.name for tensor in layout.others]
    for section, pattern in _TOWERS.items():
        if not any(re.search(pattern, name) for name in names):
            config.pop(section, None)
    if not any(re.search("mtp|nextn", name) for name in names):
        for part in (config, config.get("text_config") or {}):
            part.update({key: 0 for key in _MTP_COUNTS if part.get(key)})
    if grids:
        weights: Counter[Grid] = Counter()
        for module in layout.modules:
            if module.path in grids:
                weights[grids[module.path]] += module.size
        block = weights.most_common(1)[0][0].entry() | {path: grid.entry() for path, grid in grids.items()}
        config["quantization"] = config["quantization_config"] = block
    return config


def is_entry(entry: object) -> bool:
    """Whether this is a module's full entry, with nothing else in it."""
    kinds = {key: type(value) for key, value in entry.items()} if isinstance(entry, dict) else None
    return kinds == {"group_size": int, "bits": int, "mode": str}


def portability_findings(config: Config, names: set[str]) -> Iterator[str]:
    """What in `config` would break a loader other than mlx-lm, given the stored tensors' names."""
    quantized = {name.removesuffix(".scales") for name in names if name.endswith(".scales")}
    for section, pattern in _TOWERS.items():
        if config.get(section) and not any(re.search(pattern, name) for name in names):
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
    for key in sorted(set(block) - fields - quantized):
        yield f"config.json: quantization holds {key}, which is not a quantized module"
    for path in sorted(quantized):
        if not is_entry(block.get(path)):
            yield f"config.json: {path} needs an entry of exactly group_size, bits and mode"
