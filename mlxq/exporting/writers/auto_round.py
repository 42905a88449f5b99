"""An AutoRound checkpoint's settings, as AutoRound's loader for transformers and vLLM read them."""

from typing import Any

from mlxq.exporting.writers.integers import Layers, block_list, fields
from mlxq.source.tensors import GPTQ_SETTINGS_FILES

NAME = "AutoRound"
SETTINGS_FILE = GPTQ_SETTINGS_FILES["auto-round"]
G_IDX = False

_AS_IS = {"bits": 16, "data_type": "float"}


def settings(layers: Layers) -> dict[str, Any]:
    # A loader leaves a layer at random weights if the settings do not have its own name for it.
    exceptions = {key: g for name, g in layers.single_exceptions().items() for key in layers.spellings(name)}
    exceptions |= layers.expert_exceptions()
    lists = sorted(set(filter(None, map(block_list, layers.grids))))
    return {
        "quant_method": "auto-round",
        # vLLM reads only the first, and AutoRound's own kernels take that one only when it is symmetric.
        "packing_format": "auto_round:auto_gptq" if layers.symmetric else "auto_round",
        **fields(layers.default),
        "data_type": "int",
        "block_name_to_quantize": ",".join(key for name in lists for key in layers.spellings(name)),
        "extra_config": {key: fields(grid) if grid else _AS_IS for key, grid in exceptions.items()},
    }
