"""The TQ and int8 formats: their bytes, their error, and exports as sources."""

import json
import os

import foreign_checkpoints as make
import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from models import make_model

import mlxq
from mlxq import MlxqError
from mlxq.cli import main
from mlxq.solvers import tq
from mlxq.source.checkpoint import Source, is_export
from mlxq.source.location import locate
from mlxq.source.readers.contents import Contents

SIGNS = np.array([1 if sign == "+" else -1 for sign in "+-+-++-+--+-++-+--+-+--+-++-+--+"])
POSITIVE = [0.128395, 0.388048, 0.656759, 0.942340, 1.256231, 1.618046, 2.069017, 2.732590]
CENTROIDS = {
    4: np.array([-c for c in reversed(POSITIVE)] + POSITIVE),
    3: np.array([-1.996684, -1.291398, -0.740341, -0.247508, 0.230106, 0.725222, 1.277503, 1.988943]),
}
FORMATS = {"tq4_1s": 0.0095, "tq3_1s": 0.0346, "int8": 1e-4}
"""The largest relative squared error of each."""


def reference_decode(data, bits):
    blocks = np.frombuffer(data, np.uint8).reshape(-1, 4 + 4 * bits)
    scales = blocks[:, :4].copy().view("<f2").astype(float)
    codes = np.unpackbits(blocks[:, 4:], axis=1, bitorder="little").reshape(-1, 32, bits) @ 2 ** np.arange(
        bits
    )
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
    return (CENTROIDS[bits][codes] * np.repeat(scales, 16, axis=1)) @ hadamard / 32**0.5 * SIGNS


def relative_error(found, expected):
    found, expected = (np.array(mx.array(a).astype(mx.float32)) for a in (found, expected))
    return ((found - expected) ** 2).sum() / (expected**2).sum()


@pytest.mark.parametrize("bits", [4, 3])
def test_tq_blocks_follow_the_format_and_beat_a_fixed_scale(bits):
    weights = np.random.default_rng(0).standard_normal((2048, 32)).astype(np.float32)
    blocks = tq.encode(mx.array(weights), bits)
    decoded = reference_decode(bytes(blocks), bits)
    assert np.allclose(tq.decode(blocks, bits), decoded, atol=1e-5)
    assert ((decoded - weights) ** 2).mean() < {4: 0.007, 3: 0.027}[bits]


@pytest.mark.parametrize("bits", [4, 3])
def test_tq_takes_zeros_spikes_and_tiny_weights(bits):
    weights = np.stack([np.zeros(32), np.full(32, 1e-12), np.eye(32)[5] * 1000, SIGNS]).astype(np.float32)
    decoded = np.array(tq.decode(tq.encode(mx.array(weights), bits), bits))
    assert not decoded[:2].any()
    assert relative_error(decoded[2], weights[2]) < 0.01 and relative_error(decoded[3], weights[3]) < 0.25


@pytest.fixture
def encoder(tmp_path):
    """No config, no known architecture, and shapes that no group divides."""
    rng = np.random.default_rng(0)
    shapes = {
        "conv.weight": (20, 1, 3, 3),
        "conv.bias": (20,),
        "fc.weight": (12, 40),
        "mix": (40, 12),
        "head": (6, 7),
    }
    tensors = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    tensors["fc.weight"][3] = 0
    tensors |= {
        "steps": np.array([7, 300]),
        "empty": np.zeros((0, 4), np.float32),
        "floor": np.array([-np.inf], "f"),
    }
    make.save(tmp_path / "encoder.safetensors", tensors)
    return tmp_path / "encoder.safetensors", tensors


def test_int8_lays_out_floats_then_codes(encoder, tmp_path):
    path, tensors = encoder
    folder = mlxq.export(path, tmp_path / "out", format="int8", keep=["h*"])
    manifest = json.loads((folder / "model-int8.manifest.json").read_text())
    i8, start = {"dtype": "i8"}, 4 * 109
    assert list(manifest.items()) == [
        (
            "conv.weight",
            i8
            | {
                "dims": [20, 1, 3, 3],
                "quant": "grp",
                "count": 180,
                "scaleCount": 20,
                "scaleOffset": 0,
                "i8ByteOffset": start,
            },
        ),
        ("conv.bias", {"dims": [20], "dtype": "f32", "count": 20, "offset": 20}),
        (
            "fc.weight",
            i8
            | {
                "dims": [40, 12],
                "quant": "col",
                "count": 480,
                "scaleCount": 12,
                "scaleOffset": 40,
                "i8ByteOffset": start + 180,
            },
        ),
        (
            "mix",
            i8
            | {
                "dims": [40, 12],
                "quant": "col",
                "count": 480,
                "scaleCount": 12,
                "scaleOffset": 52,
                "i8ByteOffset": start + 660,
            },
        ),
        ("head", {"dims": [6, 7], "dtype": "f32", "count": 42, "offset": 64}),
        ("steps", {"dims": [2], "dtype": "f32", "count": 2, "offset": 106}),
        ("empty", {"dims": [0, 4], "dtype": "f32", "count": 0, "offset": 108}),
        ("floor", {"dims": [1], "dtype": "f32", "count": 1, "offset": 108}),
    ]
    blob = (folder / "model-int8.bin").read_bytes()
    assert len(blob) == start + 1140
    floats, weight = np.frombuffer(blob, "<f4", 109), tensors["fc.weight"].T
    scales = np.where(weight.any(axis=0), np.abs(weight).max(axis=0) / np.float32(127), 1)
    assert np.allclose(floats[40:52], scales, rtol=1e-6) and np.array_equal(
        floats[20:40], tensors["conv.bias"]
    )
    assert np.array_equal(
        np.frombuffer(blob, np.int8, 480, start + 180).reshape(40, 12), np.round(weight / scales)
    )


def test_tq_writes_bare_blocks_for_every_float_tensor(encoder, tmp_path):
    path, tensors = encoder
    folder = mlxq.export(path, tmp_path / "out", format="tq4_1s")
    manifest = json.loads((folder / "manifest.json").read_text())
    listed = manifest.pop("tensors")
    assert (
        manifest == {"format": "TQ4_1S", "version": 1, "model_info": {}, "quantization": {}}
        and len(listed) == 7
    )
    assert listed[0] == {
        "name": "conv_weight",
        "shape": [20, 1, 3, 3],
        "file": "conv_weight.quant",
        "original_size": 720,
    }
    decoded = reference_decode((folder / "conv_weight.quant").read_bytes(), 4)
    assert (
        decoded.size == 192 and relative_error(decoded.ravel()[:180], tensors["conv.weight"].ravel()) < 0.01
    )


@pytest.mark.parametrize("layout", FORMATS)
def test_any_tensors_come_back(encoder, tmp_path, layout):
    path, tensors = encoder
    folder = mlxq.export(path, tmp_path / "out", format=layout, keep=["head"])
    loaded = Contents(locate(folder), {}).load()
    assert loaded.keys() == tensors.keys() and mlxq.inspect(folder)["findings"] == []
    for name, expected in tensors.items():
        assert loaded[name].dtype == mx.array(expected).dtype and loaded[name].shape == expected.shape
        if name in ("conv.weight", "fc.weight", "mix"):
            assert 0 < relative_error(loaded[name], expected) < FORMATS[layout]
        else:
            assert np.array_equal(loaded[name], expected)


@pytest.mark.parametrize("layout", FORMATS)
def test_an_exported_language_model_is_a_lazy_source(tmp_path, layout):
    original = make_model(tmp_path / "model", "qwen3_moe", shards=2)
    result = CliRunner().invoke(
        main, ["export", str(original), "--format", layout, "-o", str(tmp_path / "out")]
    )
    assert result.exit_code == 0 and "bits a weight" in result.stdout
    assert is_export(tmp_path / "out") and not is_export(original) and not is_export("org/name")
    for name in ("config.json", "tokenizer.json"):
        assert (tmp_path / "out" / name).read_bytes() == (original / name).read_bytes()
    source, before = Source(tmp_path / "out"), mx.get_active_memory()
    weights = source.weights()
    mx.synchronize()  # a GPU frees what it has used a moment later
    assert mx.get_active_memory() - before < 50_000
    assert source.dropped == [] and source.stored_grids == {}
    for name, expected in Source(original).weights().items():
        assert weights[name].dtype == expected.dtype
        assert relative_error(weights[name], expected) <= (FORMATS[layout] if expected.ndim > 1 else 0)


def test_a_bare_tq_manifest_takes_its_names_from_the_architecture(tmp_path):
    original = make_model(tmp_path / "model")
    folder = mlxq.export(original, tmp_path / "out", format="tq4_1s")
    for path in folder.glob("mlxq-*"):
        path.unlink()
    name = "model.layers.1.self_attn.q_proj.weight"
    assert (
        relative_error(Source(folder).weights()[name], Source(original).weights()[name]) < FORMATS["tq4_1s"]
    )
    make.set_config(folder, num_hidden_layers=1)
    with pytest.raises(MlxqError, match="no tensor that model_layers_1_"):
        Source(folder)


def test_a_quantized_source_is_exported_as_the_floats_that_it_means(tmp_path, caplog):
    settings = {"quant_method": "gptq", "group_size": 32}
    pair = make.make_pair(tmp_path, settings, lambda rng, module, shape: make.gptq(rng, shape))
    first, second = (mlxq.export(folder, tmp_path / f"{folder.name}-out", format="int8") for folder in pair)
    expected = Source(second).weights()
    assert all(mx.array_equal(array, expected[name]) for name, array in Source(first).weights().items())
    assert "quantization_config" not in (first / "config.json").read_text() and "errors add up" in caplog.text


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"w": np.full((2, 32), np.nan, "f")}, {"format": "int8"}, "w holds NaN"),
        ({"w": np.full((2, 32), 1e6, "f")}, {"format": "tq3_1s"}, "w is too large"),
        ({"a.b": np.ones((2, 2), "f"), "a_B": np.ones(2, "f")}, {"format": "tq4_1s"}, "both be stored as"),
        ({"w": np.ones((2, 2), "f"), "ids": np.array([2**24 + 1])}, {"format": "int8"}, "ids holds integers"),
        ({"w": np.ones((2, 2), "f")}, {"format": "int8", "keep": ["x*"]}, "matches no tensor"),
        ({"w": np.ones(2, "f")}, {"format": "int8"}, "no floating-point matrix"),
        ({"w": np.ones((2, 2), "f")}, {"format": "gguf"}, "no export format 'gguf'"),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, tensors, options, message):
    make.save(tmp_path / "bad.safetensors", tensors)
    with pytest.raises(MlxqError, match=message):
        mlxq.export(tmp_path / "bad.safetensors", tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["bad.safetensors"]


def test_an_export_is_replaced_only_under_force(encoder, tmp_path):
    folder = mlxq.export(encoder[0], tmp_path / "out", format="tq4_1s")
    with pytest.raises(MlxqError, match="force=True"):
        mlxq.export(encoder[0], folder, format="int8")
    mlxq.export(encoder[0], folder, format="int8", force=True)
    assert sorted(os.listdir(folder)) == ["mlxq-export.json", "model-int8.bin", "model-int8.manifest.json"]


def test_force_spares_a_file_that_the_manifest_does_not_list(encoder, tmp_path):
    folder = mlxq.export(encoder[0], tmp_path / "out", format="tq4_1s")
    (folder / "mine.quant").write_text("mine")
    with pytest.raises(MlxqError, match=r"mine\.quant"):
        mlxq.export(encoder[0], folder, format="int8", force=True)
    assert (folder / "mine.quant").exists()
