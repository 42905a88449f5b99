"""A GPTQ checkpoint's settings, as GPTQModel, optimum and vLLM read them."""

from typing import Any

from mlxq.exporting.writers.integers import Layers, fields, joined_name, pattern
from mlxq.source.tensors import GPTQ_SETTINGS_FILES
from mlxq.version import __version__

NAME = "GPTQ"
SETTINGS_FILE = GPTQ_SETTINGS_FILES["gptq"]
G_IDX = True


def _key(name: str, layers: Layers) -> str:
    """A regex for one layer in each loader, which in vLLM may be the layer that it is joined into."""
    joined = joined_name(name, layers.architecture)
    names = [*layers.spellings(name), *[joined] * (layers.first_parts[joined] == name)]
    return "|".join(dict.fromkeys(f"{pattern(one)}$" for one in names))


def settings(layers: Layers) -> dict[str, Any]:
    # The first version is read everywhere, but cannot hold a zero of 0, which asymmetric groups have.
    version = "gptq" if layers.symmetric else "gptq_v2"
    block: dict[str, Any] = {"quant_method": "gptq", "checkpoint_format": version, **fields(layers.default)}
    block |= {"desc_act": False, "lm_head": bool(layers.heads), "pack_dtype": "int32"}
    if not layers.symmetric:
        # AutoRound's loader would take the zeros for the first version's. This key makes it refuse instead.
        block["meta"] = {"quantizer": [f"mlxq:{__version__}"]}
    exceptions = {_key(name, layers): grid for name, grid in layers.single_exceptions().items()}
    exceptions |= layers.expert_exceptions()
    if exceptions:
        block["dynamic"] = {
            f"{'+' if g else '-'}:{key}": fields(g) if g else {} for key, g in exceptions.items()
        }
    if None in layers.grids.values() and not layers.experts:
        # optimum does not read `dynamic`.
        quantized = (name for name, grid in layers.grids.items() if grid)
        block["modules_in_block_to_quantize"] = [
            [key for name in quantized for key in layers.spellings(name)]
        ]
    return block
