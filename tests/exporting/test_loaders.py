"""The loaders that a card rules out. The answers are those of `scripts/check_exports.py`."""

import pytest

from mlxq.exporting.writers.integers import Layers
from mlxq.exporting.writers.loaders import obstacles, tried_with
from mlxq.grid import Grid


@pytest.mark.parametrize(
    ("architecture", "layer", "loads"),
    [
        ("nemotron_h", "mixer.up_proj", False),
        ("laguna", "mlp.shared_expert.up_proj", False),
        ("qwen3_next", "mlp.shared_expert.up_proj", True),
    ],
)
def test_gptqmodel_is_ruled_out_where_it_finds_no_layer(architecture, layer, loads):
    name = f"model.layers.1.{layer}"
    layers = Layers({name: Grid(4)}, {name: 4096}, architecture, False)
    assert (obstacles("gptq", layers)["GPTQModel"] is None) == loads
    assert obstacles("auto-round", layers)["transformers"] is None


def test_an_architecture_that_failed_its_check_is_not_claimed():
    assert tried_with("auto-round", "laguna") and not tried_with("auto-round", "kimi_k25")
