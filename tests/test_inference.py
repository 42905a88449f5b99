"""The fast CPU path computes what mlx-lm computes."""

import mlx.core as mx
import pytest
from mixed_models import make_mixed
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from models import ARCHITECTURES

from mlxq.device import inference


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.delenv("MLXQ_KERNELS", raising=False)
    device = mx.default_device()
    mx.set_default_device(mx.cpu)
    with inference.generating():
        yield
    mx.set_default_device(device)


def logits(model):
    """Of a prompt long enough for experts' rows to be sorted, of a short one, and of single tokens."""
    tokens, cache = mx.arange(45)[None] * 7, make_prompt_cache(model)
    return mx.concatenate([model(part, cache=cache) for part in mx.split(tokens, [40, 43, 44], 1)], 1)


def reference(folder):
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    return logits(model)


def prepared(folder):
    model = load_model(folder, lazy=True)[0]
    inference.prepare(model)
    return model


def still_quantized(model):
    return [path for path, module in model.named_modules() if "scales" in module]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_width_and_mode_gives_mlx_lm_s_logits(tmp_path, architecture):
    model = prepared(make_mixed(tmp_path, architecture))
    assert not still_quantized(model)
    assert mx.abs(logits(model) - reference(tmp_path)).max() < 1e-3


def test_weights_that_take_several_chunks_and_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_SHARE", 1000)
    monkeypatch.setattr(inference, "_CHUNK", 3000)
    monkeypatch.setattr(inference, "_block_rows", inference._block_rows.__wrapped__)
    model = prepared(make_mixed(tmp_path, dtype=mx.float16, attention_bias=True))
    assert mx.abs(logits(model) - reference(tmp_path)).max() < 1e-3


@pytest.mark.parametrize("free", [0, 650_000])
def test_short_memory_leaves_experts_as_stored_and_says_so(tmp_path, monkeypatch, caplog, free):
    formats = [{"bits": 4, "group_size": 32, "mode": "affine"}, None]
    monkeypatch.setattr(inference, "_free_memory", lambda: free)
    model = prepared(make_mixed(tmp_path, "qwen3_moe", formats))
    assert "stay as stored" in caplog.text
    assert {"switch_mlp" in path for path in still_quantized(model)} == ({True} if free else {True, False})
    # With no room even the embedding's rows come out in bfloat16.
    error = mx.abs(logits(model) - reference(tmp_path))
    assert error.max() < 1e-3 if free else mx.median(error) < 0.02


def test_a_gpu_keeps_mlx_lm_s_modules(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXQ_KERNELS", "stock")
    model, stock = prepared(make_mixed(tmp_path)), load_model(tmp_path)[0]
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert model.model.norm.weight.dtype == mx.bfloat16


def test_cuda_gets_one_bit_weights_as_two_bit_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXQ_KERNELS", "stock")
    monkeypatch.setattr(inference, "on_cuda", lambda: True)
    formats = [{"bits": 1, "group_size": 32, "mode": "affine"}]
    model = prepared(make_mixed(tmp_path, "qwen3_moe", formats, dtype=mx.float32))
    assert {module.bits for module in model.modules() if "scales" in module} == {2}
    assert mx.abs(logits(model) - reference(tmp_path)).max() < 1e-3
