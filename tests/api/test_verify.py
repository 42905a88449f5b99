"""Each kind of damage to a folder is found."""

import json
import os
import shutil

import mlx.core as mx
import pytest
from click.testing import CliRunner
from models import make_model, ternary

import mlxq
from mlxq.cli import main

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("verify")
    mlxq.quantize(make_model(root / "source", edit=ternary), "ternary-moe", root / "out")
    return root


def json_edit(name, change):
    def damage(folder):
        data = json.loads((folder / name).read_text())
        change(data)
        (folder / name).write_text(json.dumps(data))

    return damage


def tensor_edit(name, change):
    def damage(folder):
        tensors = mx.load(str(folder / "model.safetensors"))
        mx.eval(tensors)
        mx.save_safetensors(str(folder / "model.safetensors"), tensors | {name: change(tensors[name])})

    return damage


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (lambda f: (f / "tokenizer_config.json").write_text("{}"), "tokenizer_config.json does not match"),
        (lambda f: (f / "mlxq-report.json").unlink(), "has no mlxq-report.json"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is in the index, but missing"),
        (lambda f: os.truncate(f / "model.safetensors", 20_000), "truncated"),
        (lambda f: shutil.copy(f / "model.safetensors", f / "model-old.safetensors"), "would merge it in"),
        (json_edit("config.json", lambda c: c["quantization"][UP].update(bits=4)), "shapes do not fit"),
        (json_edit("config.json", lambda c: c["quantization"][UP].update(bits="x")), UP),
        (json_edit("config.json", lambda c: c["quantization"].pop(UP)), f"{UP} needs an entry"),
        (json_edit("config.json", lambda c: c["quantization"].update(note=None)), "not a quantized module"),
        (json_edit("config.json", lambda c: c.update(quantization=[4])), "no quantization block"),
        (json_edit("config.json", lambda c: c.pop("quantization_config")), "does not mirror"),
        (json_edit("config.json", lambda c: c.update(vision_config={"a": 1})), "no such tower"),
        (json_edit("config.json", lambda c: c.update(num_hidden_layers=3)), "mlx-lm cannot load"),
        (json_edit("mlxq-report.json", lambda r: r.update(format_version=99)), "Upgrade mlxq"),
        (json_edit("mlxq-report.json", lambda r: r["modules"].update({UP: 3})), "is damaged"),
        (json_edit("mlxq-report.json", lambda r: r["dropped"].update(x="")), "whether x was dropped"),
        (tensor_edit(f"{UP}.scales", lambda a: a * mx.nan), f"{UP} dequantizes to NaN"),
        (tensor_edit(f"{UP}.scales", lambda a: a * 2), f"{UP} is marked lossless, but differs"),
        (tensor_edit("lm_head.scales", lambda a: a * 2), "lm_head is further from the source"),
        (
            tensor_edit("model.norm.weight", lambda a: a * 2),
            "model.norm.weight is not quantized, but differs",
        ),
    ],
)
def test_damage_is_found(made, tmp_path, damage, finding):
    damage(shutil.copytree(made / "out", tmp_path / "out"))
    result = CliRunner().invoke(
        main, ["verify", str(tmp_path / "out"), "--source", str(made / "source")], catch_exceptions=False
    )
    assert result.exit_code == 1 and finding in result.stdout


def test_a_sound_folder_passes_every_check_with_an_edited_card(made):
    with (made / "out" / "README.md").open("a") as card:
        card.write("My notes.\n")
    result = mlxq.verify(made / "out", made / "source")
    assert result.findings == [] and len(result.checks) == 7
