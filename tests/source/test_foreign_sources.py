"""Quantized checkpoints as sources: the right floats, the same codes, and refusals by name."""

import json
import shutil
from dataclasses import replace

import foreign_checkpoints as make
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from models import make_model

import mlxq
from mlxq import MlxqError
from mlxq.grid import Grid
from mlxq.source.architecture import load_stock
from mlxq.source.checkpoint import Source
from mlxq.source.location import Location, locate

UP = "model.layers.0.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
FP8 = {"quant_method": "fp8", "weight_block_size": [48, 32]}


def tensors_config(layout="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def every(packer, *arguments, **options):
    return lambda rng, module, shape: packer(rng, shape, *arguments, **options)


def assert_same_floats(quantized, plain):
    source, expected = Source(quantized), Source(plain).weights()
    weights = source.weights()
    assert weights.keys() == expected.keys()
    for name, array in weights.items():
        assert array.dtype == expected[name].dtype and mx.array_equal(array, expected[name]), name
    assert "quantization_config" not in source.config
    return source


def assert_carried(source, path, grid):
    """The codes mean the float weight, but for the rounding of scales and biases to its dtype."""
    weight, packed = source.weights()[f"{path}.weight"], source.stored(path, grid)
    assert packed.grid == grid and (packed.biases is None or packed.scales.dtype == weight.dtype)
    assert packed.dequantize(weight.dtype).shape == weight.shape
    assert mx.abs(packed.decode() - weight).max() <= 2 * mx.finfo(weight.dtype).eps * mx.abs(weight).max()
    if grid.symmetric:
        assert mx.array_equal(packed.biases, packed.scales * -(2 ** (grid.bits - 1)))


CASES = {
    **{f"gptq {b}": (GPTQ | {"bits": b}, every(make.gptq, b), Grid(b, 32)) for b in (2, 3, 4, 8)},
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, every(make.gptq, offset=0), Grid(4, 32)),
    "gptq sym, no g_idx": (
        GPTQ | {"sym": True},
        every(make.gptq, g_idx=False, sym=True),
        Grid(4, 32, symmetric=True),
    ),
    "gptq per row": (GPTQ | {"group_size": -1}, every(make.gptq, group=-1), Grid(4, 64)),
    "gptq short last group": (GPTQ | {"group_size": 96}, every(make.gptq, group=96), Grid(4, 64)),
    "gptq g16": (GPTQ | {"group_size": 16}, every(make.gptq, group=16), None),
    "gptq shuffled": (GPTQ | {"desc_act": True}, every(make.gptq, shuffled=True), None),
    "gptq shuffled, unannounced": (GPTQ, every(make.gptq, shuffled=True), None),
    "awq": (GPTQ | {"quant_method": "awq", "version": "GEMM"}, every(make.awq), Grid(4, 32)),
    "auto-round": (AUTO_ROUND | {"packing_format": "auto_round"}, every(make.gptq, offset=0), Grid(4, 32)),
    "auto-round gptq": (
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"},
        every(make.gptq),
        Grid(4, 32),
    ),
    "auto-round awq": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, every(make.awq), Grid(4, 32)),
    "packed": (tensors_config(), every(make.compressed), Grid(4, 32, symmetric=True)),
    "packed zeros": (
        tensors_config(num_bits=3, group_size=64, symmetric=False),
        every(make.compressed, 3, 64, sym=False),
        Grid(3, 64),
    ),
    "packed shuffled": (tensors_config(actorder="group"), every(make.compressed, shuffled=True), None),
    "int8 per row": (
        tensors_config("int-quantized", num_bits=8, group_size=None, symmetric=False),
        every(make.compressed, 8, -1, sym=False, packed=False),
        Grid(8, 64),
    ),
    "fp8 per row": (
        tensors_config("float-quantized", type="float"),
        every(make.fp8, (1, 999), ".weight_scale"),
        None,
    ),
    "mxfp4": (tensors_config("mxfp4-pack-quantized", type="float"), every(make.mxfp4), Grid(4, 32, "mxfp4")),
    "fp8 blocks": (FP8, every(make.fp8, (48, 32)), None),
    "fp8 inverse": (
        FP8 | {"format": "float8_e4m3fn", "weight_scale_semantics": "inverse", "scale_fmt": "ue8m0"},
        every(make.fp8, (48, 32), powers=True, inverse=True),
        None,
    ),
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, every(make.modelopt), None),
    "modelopt fp8": (
        {"quantization": {"quant_algo": "FP8"}, "producer": {"name": "modelopt"}},
        every(make.fp8, (999, 999), ".weight_scale"),
        None,
    ),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]},
        every(make.fp8, (1, 999), ".weight_scale"),
        None,
    ),
    "modelopt fp8 blocks": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32},
        lambda rng, module, shape: make.with_block_axes(*make.fp8(rng, shape, (32, 32), ".weight_scale")),
        None,
    ),
    "modelopt fp8 block scales": (
        {"quant_method": "modelopt", "quant_algo": "FP8_BLOCK_SCALES", "weight_block_size": [32, 32]},
        every(make.fp8, (32, 32)),
        None,
    ),
    "compressed fp8 blocks": (
        tensors_config(
            "float-quantized", type="float", num_bits=8, strategy="block", block_structure=[32, 32]
        ),
        every(make.fp8, (32, 32), ".weight_scale"),
        None,
    ),
    "fp8 powers": (
        FP8 | {"scale_fmt": "ue8m0"},
        every(make.fp8, (48, 32), powers=True),
        Grid(8, 32, "mxfp8"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_floats_and_codes_that_it_means(tmp_path, caplog, case):
    settings, encode, grid = CASES[case]
    source = assert_same_floats(*make.make_pair(tmp_path, settings, encode, "qwen3_moe", num_hidden_layers=1))
    assert source.stored_grids.get("model.layers.0.mlp.switch_mlp.up_proj") == grid
    assert len(source.stored_grids) == (7 if grid else 0) and source.dropped == []
    assert ("errors add up" in caplog.text) == (grid is None)
    for path, stored in source.stored_grids.items():
        assert_carried(source, path, stored)


def test_groups_that_mlx_lacks_take_the_largest_that_divides(tmp_path):
    options = {"hidden_size": 256, "intermediate_size": 576, "num_hidden_layers": 1}
    pair = make.make_pair(tmp_path, GPTQ | {"group_size": 256}, every(make.gptq, group=256), **options)
    source, down = assert_same_floats(*pair), UP.replace("up", "down")
    assert (source.stored_grids[UP], source.stored_grids[down]) == (Grid(4, 128), Grid(4, 64))
    assert_carried(source, UP, Grid(4, 128))
    assert_carried(source, down, Grid(4, 64))


@pytest.mark.parametrize("sym", [False, True])
def test_codes_carry_to_finer_grids_only(tmp_path, sym):
    settings = GPTQ | {"group_size": 64, "sym": sym}
    source = Source(
        make.make_pair(tmp_path, settings, every(make.gptq, group=64, sym=sym), dtype=mx.bfloat16)[0]
    )
    for grid in (Grid(4, 32), Grid(5, 64), Grid(6, 32, symmetric=sym), Grid(8, 64, symmetric=sym)):
        assert_carried(source, UP, grid)
    for grid in (Grid(3, 32), Grid(8, 128), Grid(4, 32, "mxfp4")):
        assert source.stored(UP, grid) is None
    assert (source.stored(UP, Grid(4, 64, symmetric=True)) is not None) == sym
    assert source.stored("lm_head", Grid(8)) is None


def test_experts_of_mixed_widths_meet_on_a_grid_that_holds_them_all(tmp_path, caplog):
    odd, skipped = "model.layers.0.mlp.experts.2.up_proj", "model.layers.1.mlp.experts.1.up_proj"
    overrides = {odd: {"bits": 2, "group_size": 32}, ".*self_attn.*": {"bits": 8}, skipped: {"bits": 16}}
    settings = AUTO_ROUND | {
        "group_size": 64,
        "packing_format": "auto_round:auto_gptq",
        "extra_config": overrides,
    }

    def encode(rng, module, shape):
        grid = (2, 32) if module == odd else (8 if "self_attn" in module else 4, 64)
        return None if module == skipped else make.gptq(rng, shape, *grid, g_idx=False)

    source = assert_same_floats(*make.make_pair(tmp_path, settings, encode, "qwen3_moe"))
    grids = source.stored_grids
    assert grids["model.layers.0.mlp.switch_mlp.up_proj"] == Grid(4, 32)
    assert grids["model.layers.0.self_attn.q_proj"] == Grid(8, 64)
    assert len(grids) == 13 and "1 of the modules" in caplog.text
    for path in [*grids, *grids]:
        assert_carried(source, path, grids[path])


def test_rows_that_sanitize_splits_carry_and_columns_do_not(tmp_path):
    def fuse(weights):
        for name in [name for name in weights if "embed_q" in name]:
            del weights[name], weights[name.replace("embed_q", "unembed_out")]
            weights[name.replace("embed_q", "kv_b_proj")] = mx.zeros((128, 32))

    source = assert_same_floats(*make.make_pair(tmp_path, GPTQ, every(make.gptq), "deepseek_v3", edit=fuse))
    assert "model.layers.0.self_attn.embed_q" not in source.stored_grids
    assert_carried(source, "model.layers.0.self_attn.unembed_out", Grid(4, 32))
    assert_carried(source, "model.layers.1.mlp.switch_mlp.down_proj", Grid(4, 32))


AWKWARD = """
import mlx.core as mx
from mlx_lm.models import llama
ModelArgs = llama.ModelArgs
class Model(llama.Model):
    def sanitize(self, weights):
        for name, w in weights.items():
            if "q_proj" in name:
                weights[name] = w.reshape(2, 16, 2, -1).swapaxes(1, 2).reshape(w.shape)
            if "k_proj" in name:
                weights[name] = w.reshape(2, 32, 64)[::-1].reshape(64, 64)
            if "v_proj" in name:
                weights[name] = w.T
            if "o_proj" in name:
                weights[name] = w * 2
        return weights
"""


def test_only_whole_rows_carry_through_an_unknown_sanitize(tmp_path):
    folder, _ = make.make_pair(tmp_path, GPTQ, every(make.gptq), num_hidden_layers=1)
    (folder / "awkward.py").write_text(AWKWARD)
    make.set_config(folder, model_file="awkward.py")
    source = Source(folder, trust_remote_code=True)
    assert {path.rpartition(".")[2] for path in source.stored_grids} == {
        "q_proj",
        "up_proj",
        "gate_proj",
        "down_proj",
    }
    assert_carried(source, "model.layers.0.self_attn.q_proj", Grid(4, 32))


def test_gpt_oss_reads_as_stock_mlx_lm_reads_it(tmp_path):
    folder = make_model(tmp_path / "model", "gpt_oss")
    rng, weights = np.random.default_rng(0), mx.load(str(folder / "model.safetensors"))
    stored = {name: array for name, array in weights.items() if ".experts." not in name}
    for layer in range(2):
        for name, shape in (("gate_up_proj", (4, 256, 64)), ("down_proj", (4, 64, 128))):
            parts, _ = make.mxfp4(rng, shape, ("_blocks", "_scales"))
            parts["_blocks"] = parts["_blocks"].reshape(*shape[:2], -1, 16)
            parts["_bias"] = mx.ones(shape[:2], mx.bfloat16)
            stored |= {f"model.layers.{layer}.mlp.experts.{name}{key}": part for key, part in parts.items()}
    make.save(folder / "model.safetensors", stored)
    make.set_config(folder, quantization_config={"quant_method": "mxfp4"})
    source, stock = Source(folder), dict(tree_flatten(load_stock(folder).parameters()))
    assert len(source.stored_grids) == 6 and source.dropped == []
    for path, grid in source.stored_grids.items():
        assert_carried(source, path, Grid(8, 32, "mxfp8"))
        assert_carried(source, path, grid)
        assert all(
            mx.array_equal(a, stock[f"{path}.{n}"]) for n, a in source.stored(path, grid).arrays().items()
        )


@pytest.mark.parametrize("architecture", ["granitemoe", "deepseek_v3", "qwen2_vl"])
def test_an_mlx_folder_gives_back_its_own_tensors(tmp_path, architecture):
    folder = make_model(tmp_path / "model", architecture)
    model = Source(folder).load()
    choices = [Grid(3, 32), Grid(8, 32), Grid(4, 32, "mxfp4"), Grid(4, 16, "nvfp4"), Grid(8, 32, "mxfp8")]
    paths = sorted(path for path, module in model.named_modules() if hasattr(module, "to_quantized"))
    grids = {path: choices[i % len(choices)] for i, path in enumerate(paths)}
    nn.quantize(model, class_predicate=lambda path, _: path in grids and grids[path].entry())
    stored = dict(tree_flatten(model.parameters()))
    make.save(folder / "model.safetensors", stored)
    # Old folders leave entries out, and then the shapes decide.
    make.set_config(folder, quantization=Grid(4).entry() | {path: grids[path].entry() for path in paths[3:]})
    source = Source(folder)
    assert source.stored_grids == grids
    for path, grid in grids.items():
        packed = source.stored(path, grid)
        assert all(mx.array_equal(array, stored[f"{path}.{name}"]) for name, array in packed.arrays().items())
        assert mx.array_equal(packed.dequantize(mx.bfloat16), source.weights()[f"{path}.weight"])


def test_nothing_is_read_early_or_kept(tmp_path):
    options = {"hidden_size": 256, "moe_intermediate_size": 256}
    folder, _ = make.make_pair(tmp_path, GPTQ, every(make.gptq), "qwen3_moe", **options)
    source, before = Source(folder), mx.get_active_memory()
    weights = source.weights()
    for path, grid in source.stored_grids.items():
        mx.eval(source.stored(path, grid).arrays(), weights.pop(f"{path}.weight"))
    mx.synchronize()
    assert mx.get_active_memory() - before < (folder / "model.safetensors").stat().st_size / 10


def test_a_hub_model_is_planned_from_headers_and_checked_once_downloaded(tmp_path, monkeypatch):
    folder, plain = make.make_pair(tmp_path, GPTQ, every(make.gptq, shuffled=True))
    expected, location = Source(plain).weights(), replace(locate(folder), repo="org/name")
    header = location.header("model.safetensors")
    shutil.move(folder / "model.safetensors", tmp_path)
    monkeypatch.setattr("mlxq.source.checkpoint.locate", lambda *_: location)
    monkeypatch.setattr(Location, "header", lambda *_: header)
    monkeypatch.setattr(Location, "fetch", lambda *_: shutil.copy(tmp_path / "model.safetensors", folder))
    source = Source("org/name")
    source.load(shapes_only=True)
    assert source.stored_grids[UP] == Grid(4, 32) and not (folder / "model.safetensors").exists()
    assert source.stored(UP, Grid(4, 32)) is None
    assert mx.array_equal(source.weights()[f"{UP}.weight"], expected[f"{UP}.weight"])


def test_dropped_names_stored_tensors_and_the_digest_covers_the_settings_file(tmp_path):
    def add(weights):
        weights["visual.blocks.0.up_proj.weight"] = mx.zeros((32, 32))
        weights["model.layers.0.self_attn.k_scale"] = mx.ones(())

    folder, _ = make.make_pair(tmp_path, None, every(make.gptq, g_idx=False), "qwen2_vl", edit=add)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    source = Source(folder, text_only=True)
    tower = [
        f"visual.blocks.0.{n}"
        for n in ("attn.qkv.weight", "up_proj.qweight", "up_proj.qzeros", "up_proj.scales")
    ]
    assert source.dropped == ["model.layers.0.self_attn.k_scale", *tower]
    assert_carried(source, f"language_model.{UP}", Grid(4, 32))
    digest = source.digest
    (folder / "quantize_config.json").write_text(
        json.dumps({"group_size": 32, "checkpoint_format": "gptq_v2"})
    )
    assert Source(folder).digest != digest


@pytest.fixture(scope="module")
def symmetric_gptq(tmp_path_factory):
    return make.make_pair(tmp_path_factory.mktemp("gptq"), GPTQ, every(make.gptq, sym=True))[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "does not read bitsandbytes"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin format"),
        (GPTQ | {"checkpoint_format": "gptq_v2", "sym": True}, "mislabelled"),
        (GPTQ | {"group_size": 48}, "has 4 scales for 128 inputs"),
        (GPTQ | {"quant_method": "awq"}, "not 4-bit AWQ's"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "gemv packing"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type mx_fp"),
        (AUTO_ROUND | {"packing_format": "auto_round:marlin"}, "auto_round:marlin packing"),
        (AUTO_ROUND | {"rotation_config": {"size": 32}}, "rotation_config"),
        (tensors_config("marlin-24"), "marlin-24 format"),
        (tensors_config() | {"transform_config": {"u": 1}}, "transform_config"),
        (tensors_config() | {"config_groups": [1]}, "malformed"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"format": "float8_e4m3fnuz"}, "e4m3fnuz"),
        (FP8 | {"weight_scale_semantics": "logarithm"}, "weight_scale_semantics logarithm"),
        (GPTQ | {"dynamic": {"+:.*": {"rotation": "hadamard"}}}, "`rotation`, which may change"),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "two formats"),
        (GPTQ | {"quant_method": "awq", "desc_act": True}, "desc_act True"),
        (AUTO_ROUND | {"extra_config": {UP: {"data_type": "mx_fp"}}}, "data_type mx_fp"),
        (tensors_config(weight_layout="tiled"), "weight_layout"),
        ({"quant_method": "mxfp4", "swizzled_scales": True}, "swizzled_scales"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (None, "qweight holds I32 codes"),
        ("gptq", "must be a JSON object"),
    ],
)
def test_other_variants_are_refused_by_name(symmetric_gptq, settings, message):
    make.set_config(symmetric_gptq, quantization_config=settings)
    with pytest.raises(MlxqError, match=message):
        Source(symmetric_gptq)


def test_an_unknown_setting_is_refused_and_those_of_calibration_are_not(symmetric_gptq):
    extras = {"damp_percent": 0.01, "exllama_config": {"version": 1}, "rotation": None}
    make.set_config(symmetric_gptq, quantization_config=GPTQ | extras)
    Source(symmetric_gptq)
    make.set_config(symmetric_gptq, quantization_config=GPTQ | {"flavour": "mint"})
    with pytest.raises(MlxqError, match="`flavour`"):
        Source(symmetric_gptq)


@pytest.mark.parametrize(
    ("part", "message"), [(".g_idx", "group that has no scale"), (".qzeros", "is missing")]
)
def test_a_damaged_module_is_named(tmp_path, part, message):
    def encode(rng, module, shape):
        parts, values = make.gptq(rng, shape)
        if module == UP and (lost := parts.pop(part)).ndim == 1:
            parts[part] = lost + 1
        return parts, values

    with pytest.raises(MlxqError, match=f"{UP}{part} .*{message}"):
        Source(make.make_pair(tmp_path, GPTQ, encode)[0])


def test_a_config_that_transformers_5_saved_means_the_same_model(tmp_path):
    scaling = {"rope_type": "linear", "factor": 4.0}
    folder = make_model(tmp_path, dtype=mx.float32, rope_theta=50.0, rope_scaling=scaling)
    tokens = mx.arange(8)[None]
    expected = Source(folder).load()(tokens)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config))
    assert mx.array_equal(Source(folder).load()(tokens), expected)


def test_quantize_keeps_every_code_without_a_recipe_and_warns_before_a_second_rounding(tmp_path, caplog):
    folder, plain = make.make_pair(tmp_path, GPTQ | {"bits": 3}, every(make.gptq, 3), "qwen3_moe", mx.float32)
    mlxq.quantize(folder, None, tmp_path / "same")
    assert "errors add up" not in caplog.text
    written = mx.load(str(tmp_path / "same" / "model.safetensors"))
    stored = mx.load(str(folder / "model.safetensors"))["model.layers.1.mlp.experts.2.up_proj.qweight"]
    assert mx.array_equal(
        written["model.layers.1.mlp.switch_mlp.up_proj.weight"][2], stored.view(mx.uint32).T
    )
    tokens = mx.arange(8)[None]
    assert mx.allclose(load_stock(tmp_path / "same")(tokens), load_stock(plain)(tokens), atol=1e-3)
    facts = mlxq.inspect(tmp_path / "same" / "mlxq-report.json")
    assert facts["quantized_modules"] == facts["widths"]["MLX 3-bit g32"]["tensors"] == 14
    mlxq.quantize(tmp_path / "same", "2bit", tmp_path / "fewer", method="rtn")
    assert "errors add up" in caplog.text
