"""Small mixed-precision folders, made by MLX and mlx-lm alone."""

import itertools
import json

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import load_model, save_model
from models import make_model

FEWEST_BITS = 2 if mx.cuda.is_available() else 1  # mlx-lm alone cannot run 1-bit weights on CUDA
FORMATS = [
    *({"bits": bits, "group_size": 32, "mode": "affine"} for bits in (8, 2, 3, 4, 5, 6, FEWEST_BITS)),
    {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    {"bits": 4, "group_size": 16, "mode": "nvfp4"},
    {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    None,
]


def make_mixed(folder, architecture="llama", formats=FORMATS, **settings):
    """A random model whose modules take `formats` in turn. None leaves a module as it is."""
    model, config = load_model(make_model(folder, architecture, **settings))
    turns, entries = itertools.cycle(formats), {}

    def choose(path, module):
        if hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0 and (entry := next(turns)):
            entries[path] = entry
        return entries.get(path, False)

    with mx.stream(mx.cpu):
        nn.quantize(model, class_predicate=choose)
    mx.eval(model.parameters())
    save_model(folder, model)
    (folder / "config.json").write_text(json.dumps(config | {"quantization": FORMATS[0] | entries}))
    return folder
