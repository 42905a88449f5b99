"""From a recipe to a folder that stock mlx-lm runs."""

import json

import mlx.core as mx
import mlx_lm
import pytest
from click.testing import CliRunner
from mlx.utils import tree_flatten
from models import ARCHITECTURES, contents, make_model, make_own_model, ternary

import mlxq
from mlxq.cli import main
from mlxq.output import shards

PROJECTIONS = [f"self_attn.{n}_proj" for n in "qkvo"] + [
    f"mlp.switch_mlp.{n}_proj" for n in ("gate", "up", "down")
]


def ternary_recipe(layers):
    ends = {name: {"bits": 8, "lossless": False} for name in ("model.word_embeddings", "lm_head")}
    exact = {"bits": 2, "lossless": True}
    return ends | {f"model.layers.{i}.{name}": exact for i in range(layers) for name in PROJECTIONS}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_round_trip(tmp_path, architecture):
    source = make_model(tmp_path / "source", architecture, shards=2)
    plain, calibrated = tmp_path / "plain", tmp_path / "calibrated"
    mlxq.quantize(source, "4bit", plain, method="rtn")
    report = mlxq.quantize(source, "4bit", calibrated, calibration_tokens=512)
    assert mlxq.verify(calibrated, source).findings == []

    model, tokenizer = mlx_lm.load(str(calibrated))
    assert next(mlx_lm.stream_generate(model, tokenizer, "Hello", max_tokens=1)).generation_tokens == 1
    stored = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    tower = 8 * 64 * 2 * (architecture == "qwen2_vl")  # kept, and not loaded by mlx-lm
    assert stored + tower == report["bytes"] == mlxq.plan(source, "4bit").nbytes
    assert {module["role"] for module in report["kept"].values()} <= {"router", "vision"}
    assert all(module["role"] not in ("router", None) for module in report["modules"].values())
    assert all(module.get("output_error", 0) <= 1 for module in report["modules"].values())
    before, after = mlxq.evaluate([plain, calibrated], source, windows=1)
    assert after["kl"] < 0.8 * before["kl"]


def test_a_ternary_moe_is_exact(tmp_path):
    source = make_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=24, edit=ternary)
    weight = mx.load(str(source / "model.safetensors"))["model.layers.0.self_attn.q_proj.weight"]
    assert mx.any(weight.view(mx.uint16) == 0x8000)
    report = mlxq.quantize(source, ternary_recipe(24), tmp_path / "out")
    outcomes = [(m["bits"], m["solver"], m["lossless"]) for m in report["modules"].values()]
    assert outcomes.count((2, "exact", True)) == 168 and outcomes.count((8, "rtn", False)) == 2
    assert len(outcomes) == 170 and report["calibration"] is None
    assert set(report["kept"]) == {f"model.layers.{i}.mlp.gate" for i in range(24)}
    assert mlxq.verify(tmp_path / "out", source).findings == []


def test_a_model_with_its_own_code_needs_trust(tmp_path):
    source = make_own_model(tmp_path / "source", edit=ternary)
    with pytest.raises(mlxq.MlxqError, match="trust_remote_code=True"):
        mlxq.quantize(source, ternary_recipe(2), tmp_path / "out")
    report = mlxq.quantize(source, ternary_recipe(2), tmp_path / "out", trust_remote_code=True)
    assert report["modules"]["model.layers.1.self_attn.qkv_proj"]["lossless"]
    assert mlxq.verify(tmp_path / "out", source, trust_remote_code=True).findings == []
    assert not (tmp_path / "out" / "__pycache__").exists()


def test_lossless_stops_with_the_fewest_exact_bits(tmp_path):
    with pytest.raises(mlxq.MlxqError, match=r"layers\.0\.self_attn\.._proj cannot be lossless.*no grid"):
        mlxq.quantize(make_model(tmp_path / "a", "qwen3_moe"), ternary_recipe(2), tmp_path / "out")
    source = make_model(tmp_path / "b", edit=ternary)
    with pytest.raises(mlxq.MlxqError, match="fewest exact bits are 2"):
        mlxq.quantize(source, {"@mlp": {"bits": 1, "lossless": True}}, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_lossless_without_bits_takes_the_fewest_and_the_largest_group(tmp_path, notices):
    report = mlxq.quantize(
        make_model(tmp_path / "source", edit=ternary), {"*": {"lossless": True}}, tmp_path / "out"
    )
    grids = {path.rpartition(".")[2]: (m["bits"], m["group_size"]) for path, m in report["modules"].items()}
    assert grids["down_proj"] == (2, 128) and grids["up_proj"] == (2, 64)
    assert set(report["kept"]) == {"model.embed_tokens", "lm_head"} and "no grid is exact" in notices()


def test_an_exact_fit_is_taken_unasked(tmp_path):
    report = mlxq.quantize(
        make_model(tmp_path / "source", edit=ternary), "3bit", tmp_path / "out", calibration_tokens=64
    )
    assert {m["solver"] for m in report["modules"].values() if m["bits"] == 3} == {"exact"}


def test_every_width_and_mode_in_one_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    settings = [{"bits": bits} for bits in (1, 2, 3, 5, 6)] + [
        {"mode": m} for m in ("mxfp4", "nvfp4", "mxfp8")
    ]
    settings += [{"bits": 4, "symmetric": True, "group_size": 32}]
    names = [f"model.layers.{i}.self_attn.{n}_proj" for i in range(2) for n in "qkvo"] + ["lm_head"]
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    report = mlxq.quantize(source, dict(zip(names, settings, strict=True)), out, calibration_tokens=128)
    assert (
        set(report["fallbacks"]) == set(names[5:7]) and report["modules"]["lm_head"]["solver"] == "calibrated"
    )
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 2
    assert mlxq.verify(out, source).findings == []


@pytest.mark.parametrize("method", ["rtn", "calibrated", "tuned"])
def test_the_resolved_recipe_rebuilds_the_folder(tmp_path, method):
    source = make_model(tmp_path / "source", "granitemoe")
    tokens = None if method == "rtn" else 256
    recipe = {"*": 3, "$tuning": {"iters": 2}}
    mlxq.quantize(source, recipe, tmp_path / "first", method=method, calibration_tokens=tokens)
    mlxq.quantize(source, tmp_path / "first" / "mlxq-recipe.json", tmp_path / "second")
    first, second = contents(tmp_path / "first"), contents(tmp_path / "second")
    assert first["model.safetensors"] == second["model.safetensors"]
    assert not any(str(tmp_path).encode() in data for data in first.values())


def test_a_rebuild_on_other_text_says_so(tmp_path, notices):
    source, text = make_model(tmp_path / "source"), tmp_path / "text.txt"
    text.write_text("One thing after another. " * 20)
    mlxq.quantize(source, "4bit", tmp_path / "first", calibration=text, calibration_tokens=64)
    mlxq.quantize(source, tmp_path / "first" / "mlxq-recipe.json", tmp_path / "same", calibration=text)
    assert "$calibration" not in notices()
    text.write_text("Something else entirely. " * 20)
    mlxq.quantize(source, tmp_path / "first" / "mlxq-recipe.json", tmp_path / "other", calibration=text)
    assert notices().count("$calibration") == 1


def test_side_files_are_copied_and_stop_tokens_survive_a_byte_order_mark(tmp_path, notices):
    source = make_model(tmp_path / "source", shards=2)
    extra = {"LICENSE": b"Terms\r\n", "generation_config.json": b'\xef\xbb\xbf{"eos_token_id": [256, 7]}'}
    for name, data in (extra | {"trainer_state.json": b"{}"}).items():
        (source / name).write_bytes(data)
    mx.save_safetensors(str(source / "model-old.safetensors"), {"lm_head.weight": mx.zeros(1)})
    mlxq.quantize(source, "8bit", tmp_path / "out")
    written = contents(tmp_path / "out")
    for name in [*extra, "tokenizer.json"]:
        assert written[name] == (source / name).read_bytes().removeprefix(b"\xef\xbb\xbf")
    assert mlx_lm.load(str(tmp_path / "out"))[1].eos_token_ids >= {256, 7}
    assert "model-old.safetensors" in notices() and "trainer_state.json" in notices()


def test_a_module_that_mlx_lm_cannot_run_quantized_stays(tmp_path, notices):
    source = make_own_model(
        tmp_path / "source", lambda code: code.replace("self.lm_head(h)", "h @ self.lm_head.weight.T")
    )
    report = mlxq.quantize(source, "8bit", tmp_path / "out", trust_remote_code=True)
    assert "lm_head" in report["kept"] and "cannot run it quantized" in notices()


def test_the_commands_print_results_and_one_line_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "source", "qwen3_moe")

    def run(*arguments):
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    assert "model.layers.N.mlp.switch_mlp.up_proj" in run("plan", "source", "--recipe", "2bit-moe").stdout
    planned = json.loads(
        run("plan", "--model", "source", "-r", "2bit-moe.json", "--json", "--save", "r.json").stdout
    )
    assert (
        f"{planned['bits_per_weight']:.3f} bits"
        in run("quantize", "source", "-r", "r.json", "--method", "rtn").stdout
    )
    assert run("verify", "--source", "source").exit_code == 0
    assert "routers" in run("eval", "--source", "source", "--windows", "1").stdout
    assert "ternary-moe" in run("recipes").stdout and json.loads(run("recipes", "4bit").stdout)["*"] == {
        "bits": 4
    }
    failed = run("quantize", "source", "--recipe", "8bit")
    assert (failed.exit_code, failed.stdout) == (1, "") and "--force" in failed.stderr


@pytest.mark.skipif(mx.cuda.is_available(), reason="the GPU is in use")
def test_an_nvidia_gpu_beside_the_cpu_build_is_named(tmp_path, monkeypatch, notices):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    mlxq.quantize(make_model(tmp_path / "source"), "8bit", tmp_path / "out")
    assert "pip uninstall -y mlx-cpu" in notices()
