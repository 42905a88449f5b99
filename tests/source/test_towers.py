"""Towers and MTP heads, with mlx-vlm out of reach: they are kept all the same."""

import json
import shutil

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model
from models import BASE, make_model
from recipe_layouts import decoder

import mlxq
from mlxq.grid import Grid
from mlxq.layout import Layout, ModuleInfo
from mlxq.recipe import folded_recipe, make_plan, read_recipe
from mlxq.upstream import vlm

TOWER = "model.visual.blocks.0.mlp.up_proj"


@pytest.fixture(autouse=True)
def without_mlx_vlm(monkeypatch):
    monkeypatch.setattr(vlm, "installed", lambda: False)


def _random(*shape):
    return mx.random.normal(shape).astype(mx.bfloat16)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Qwen3-VL under its published names, which mlx-lm cannot load beside an MLX text model."""

    def publish(weights):
        for name in list(weights):
            new = name.replace("language_model.model", "model.language_model")
            weights[new.removeprefix("language_model.")] = weights.pop(name)
        weights[f"{TOWER}.weight"] = _random(32, 64)
        weights["model.visual.patch_embed.proj.weight"] = _random(8, 3, 2, 4, 4)
        weights["model.audio_tower.input_max"] = mx.array(mx.inf)

    folder = make_model(
        tmp_path_factory.mktemp("towers") / "source",
        "qwen3_vl",
        text_config=BASE | {"model_type": "qwen3_vl_text"},
        edit=publish,
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": {"depth": 1}}))
    return folder


@pytest.fixture(scope="module")
def output(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vlm, "installed", lambda: False)
        mlxq.quantize(source, "4bit", source.with_name("out"), method="rtn")
    return source.with_name("out")


def _tensors(folder, pattern="*.safetensors"):
    return {name: array for file in folder.glob(pattern) for name, array in mx.load(str(file)).items()}


def _json(path):
    return json.loads(path.read_text())


def test_towers_are_kept_unchanged_where_only_mlx_vlm_looks(source, output):
    original, towers = _tensors(source), _tensors(output, "towers.safetensors")
    assert set(towers) == {name for name in original if "visual" in name or "audio" in name}
    assert all(mx.array_equal(array, original[name]) for name, array in towers.items())
    index = _json(output / "model.safetensors.index.json")["weight_map"]
    assert set(index) == set(_tensors(output)) and index[f"{TOWER}.weight"] == "towers.safetensors"
    assert _json(output / "config.json")["vision_config"]["depth"] == 1
    assert load_model(output)[0](mx.array([[1, 2]])).shape == (1, 2, 320)

    report = _json(output / "mlxq-report.json")
    assert report["dropped"] == {} and report["parts"] == {"vision": 2 * (2048 + 768), "audio": 4}
    assert report["bytes"] == sum(array.nbytes for array in _tensors(output).values())
    assert mlxq.verify(output, source).findings == []


def test_an_output_is_a_source_with_its_towers(output, tmp_path):
    mlxq.quantize(output, None, tmp_path / "again", method="rtn")
    first, again = _tensors(output), _tensors(tmp_path / "again")
    assert set(first) == set(again) and all(mx.array_equal(first[name], again[name]) for name in first)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda towers: towers.update({f"{TOWER}.weight": _random(32, 64)}), "differs from the source"),
        (lambda towers: towers.pop(f"{TOWER}.weight"), f"the index disagree on {TOWER}"),
    ],
)
def test_verify_accounts_for_each_tower_tensor(source, output, tmp_path, change, finding):
    folder = shutil.copytree(output, tmp_path / "copy")
    change(towers := _tensors(output, "towers.safetensors"))
    mx.save_safetensors(str(folder / "towers.safetensors"), towers)
    assert finding in "\n".join(mlxq.verify(folder, source).findings)


def test_what_needs_mlx_vlm_says_how_to_install_it(source, tmp_path):
    with pytest.raises(mlxq.MlxqError, match=r'vision tower cannot be .*pip install "mlxq\[vision\]"'):
        mlxq.plan(source, {"*": 4, "@vision": 8})
    folder = shutil.copytree(source, tmp_path / "smol")
    (folder / "config.json").write_text(
        json.dumps(_json(source / "config.json") | {"model_type": "idefics3"})
    )
    with pytest.raises(mlxq.MlxqError, match=r'pip install "mlxq\[vision\]"'):
        mlxq.plan(folder, "4bit")


def test_a_target_size_counts_the_towers(source, tmp_path):
    report = mlxq.quantize(
        source, None, tmp_path / "out", target_size=80_000, method="rtn", calibration_tokens=128
    )
    assert sum(array.nbytes for array in _tensors(tmp_path / "out").values()) <= 80_000
    assert f"{TOWER}" in report["kept"]


def _with_parts():
    text = decoder()
    tower = [f"vision_tower.encoder.layers.{i}.mlp.up_proj" for i in range(40)]
    parts = [ModuleInfo(path, (64, 64), role="vision") for path in tower]
    parts.append(ModuleInfo("model.layers.99.mlp.up_proj", (64, 64), role="mtp"))
    return text, Layout((*text.modules, *parts), text.others)


def _bits(recipe, layout):
    return [row.grid and row.grid.bits for row in make_plan(read_recipe(recipe), layout).rows]


def test_parts_change_no_width_of_the_text_model():
    text, whole = _with_parts()
    recipe = {"*": 4, "*.up_proj": 2, "@mlp": 3, "model.layers.[-1].mlp.up_proj": 8}
    assert _bits(recipe, whole) == _bits(recipe, text) + [None] * 41


def test_roles_and_paths_reach_the_parts_and_fold_back():
    text, whole = _with_parts()
    recipe = {"*": 4, "@vision": 8, "model.visual.encoder.layers.0.*": 16, "@mtp": 3}
    assert _bits(recipe, whole)[len(text.modules) :] == [None] + [8] * 39 + [3]
    for given in (recipe, {"*": 4}):
        assert _bits(folded_recipe(make_plan(read_recipe(given), whole)), whole) == _bits(given, whole)


def _mtp_after_the_layers(weights):
    weights["model.layers.61.eh_proj.weight"] = _random(64, 128)
    weights["model.layers.61.enorm.weight"] = _random(64)


def test_an_mtp_head_is_kept_apart_from_the_shards(tmp_path):
    matrix = "model.layers.61.eh_proj"
    source, out = tmp_path / "source", tmp_path / "out"
    make_model(source, "deepseek_v3", edit=_mtp_after_the_layers, num_nextn_predict_layers=1)
    mlxq.quantize(source, {"*": 8, "@mtp": 6}, out, method="rtn")
    head, original, config = (
        mx.load(str(out / "mtp.weights"), format="safetensors"),
        _tensors(source),
        _json(out / "config.json"),
    )
    assert [path.name for path in out.rglob("*.safetensors")] == ["model.safetensors"]
    assert not set(head) & set(_json(out / "model.safetensors.index.json")["weight_map"])
    assert config["num_nextn_predict_layers"] == 1
    assert config["mtplx_mtp_quantization"][matrix] == Grid(6).entry()
    weight = mx.dequantize(*(head.pop(f"{matrix}.{part}") for part in ("weight", "scales", "biases")), bits=6)
    assert mx.allclose(weight, original[f"{matrix}.weight"], atol=0.1)
    ((name, other),) = head.items()
    assert mx.array_equal(other, original[name])
    assert mlxq.verify(out, source).findings == []
    assert (
        mlxq.quantize(out, None, tmp_path / "again", method="rtn")["modules"][matrix]["solver"] == "carried"
    )


def test_text_only_drops_the_towers_and_says_so(source, output, tmp_path):
    out = tmp_path / "out"
    report = mlxq.quantize(source, "4bit", out, method="rtn", text_only=True)
    towers, text = _tensors(output, "towers.safetensors"), _tensors(output, "model*.safetensors")
    assert set(report["dropped"]) == set(towers) and set(_tensors(out)) == set(text)
    assert all(mx.array_equal(array, text[name]) for name, array in _tensors(out).items())
    assert "vision_config" not in _json(out / "config.json")
    assert mlxq.plan(source, "4bit", text_only=True).nbytes == report["bytes"]
    assert "text model alone" in (out / "README.md").read_text()
    assert mlxq.verify(out, source).findings == []


@pytest.mark.parametrize("name", ["mtp.weights", "mtp.safetensors"])
def test_a_folder_opens_with_its_mtp_head_under_either_name(tmp_path, name):
    source, first, second = (tmp_path / part for part in ("source", "first", "second"))
    make_model(source, "deepseek_v3", edit=_mtp_after_the_layers, num_nextn_predict_layers=1)
    mlxq.quantize(source, {"*": 8, "@mtp": 6}, first, method="rtn")
    head = (first / "mtp.weights").rename(first / name).read_bytes()
    report = first / "mlxq-report.json"
    report.write_text(report.read_text().replace("mtp.weights", name))
    assert mlxq.verify(first, source=source).findings == []
    mlxq.quantize(first, {"*": 8}, second, method="rtn")
    assert (second / "mtp.weights").read_bytes() == head
