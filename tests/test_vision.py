"""Multimodal models through stock mlx-vlm, against what transformers computes."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model as load_text_model
from multimodal import FAMILIES, picture_inputs, save_with_transformers

import mlxq

torch = pytest.importorskip("torch")
vlm = pytest.importorskip("mlx_vlm.utils")


@pytest.fixture(autouse=True)
def without_a_compiler():
    mx.disable_compile()
    yield
    mx.enable_compile()


def _error(ours, truth):
    """The median over positions of the relative error of the logits."""
    ours, truth = np.array(ours)[0], truth[0].numpy()
    return np.median(np.linalg.norm(ours - truth, axis=-1) / np.linalg.norm(truth, axis=-1))


def _float32(model):
    model.set_dtype(mx.float32)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_an_output_loads_in_both_libraries_and_sees_what_its_source_does(tmp_path, family):
    truth, out = save_with_transformers(tmp_path / "source", family), tmp_path / "out"
    report = mlxq.quantize(
        tmp_path / "source", {"*": 8, "@vision": {"bits": 8, "group_size": 32}}, out, method="rtn"
    )
    assert any(module["role"] == "vision" for module in report["modules"].values())
    assert report["bytes"] == sum(
        a.nbytes for f in out.glob("*.safetensors") for a in mx.load(str(f)).values()
    )

    inputs, tokens = picture_inputs(family), np.arange(10, 30)[None]
    with torch.no_grad():
        seeing = truth(**{name: torch.from_numpy(array) for name, array in inputs.items()}).logits
        reading = truth(torch.from_numpy(tokens)).logits
    assert _error(_float32(load_text_model(out)[0])(mx.array(tokens)), reading) < 0.04
    given = {name: mx.array(array) for name, array in inputs.items()}
    assert _error(_float32(vlm.load_model(out))(mask=None, **given).logits, seeing) < 0.04
