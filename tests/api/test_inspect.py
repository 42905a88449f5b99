"""`mlxq inspect` on each kind of file, whole and damaged."""

import json
import shutil

import foreign_checkpoints as make
import pytest
from click.testing import CliRunner
from models import make_model

import mlxq
from mlxq import MlxqError
from mlxq.cli import main
from mlxq.source.checkpoint import Source

MANIFESTS = {"int8": "model-int8.manifest.json", "tq4_1s": "manifest.json"}
MATRICES, VECTORS, ROWS = 81_920, 192, 1_216
"""The weights of a one-layer llama, and the outputs of its matrices."""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("inspect")
    make_model(root / "model", num_hidden_layers=1, shards=3)
    for layout in MANIFESTS:
        mlxq.export(root / "model", root / layout, format=layout)
    return root


def test_sizes_and_widths(folders):
    sizes = {
        "model": 2 * (MATRICES + VECTORS),
        "tq4_1s": (MATRICES + VECTORS) * 5 // 8,
        "int8": MATRICES + 4 * (ROWS + VECTORS),
    }
    for name, size in sizes.items():
        facts = mlxq.inspect(folders / name)
        assert (facts["tensors"], facts["parameters"], facts["bytes"]) == (12, MATRICES + VECTORS, size)
        assert facts["findings"] == []
    assert facts["widths"]["float32"] == {"tensors": 3, "parameters": VECTORS, "bytes": 4 * VECTORS}


def test_a_quantized_checkpoint_counts_weights_and_not_words(tmp_path):
    settings = {"quant_method": "gptq", "group_size": 32}
    folder, _ = make.make_pair(tmp_path, settings, lambda rng, _, shape: make.gptq(rng, shape, 3))
    result = CliRunner().invoke(main, ["inspect", str(folder)])
    assert ["GPTQ", "3-bit", "g32", "14", "81,920", "40,896"] in [
        line.split() for line in result.stdout.splitlines()
    ]
    make.set_config(folder, quantization_config={"quant_method": "hqq"})
    assert "does not read hqq" in mlxq.inspect(folder)["findings"][0]


def test_every_bad_shard_is_named(folders, tmp_path):
    folder = shutil.copytree(folders / "model", tmp_path / "model")
    first, second, _ = sorted(folder.glob("*.safetensors"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    missing, cut = mlxq.inspect(folder)["findings"]
    assert first.name in missing and second.name in cut


def test_a_recipe_as_people_type_it(tmp_path):
    (tmp_path / "mine.json").write_text('// mine\n{"*": 4, "@head": 8,}')
    assert mlxq.inspect(tmp_path / "mine.json")["rules"] == 2
    with pytest.raises(MlxqError, match="no file"):
        mlxq.inspect(tmp_path / "other.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_under_a_title_line(folders, tmp_path, encoding):
    path = shutil.copytree(folders / "int8", tmp_path / "copy") / MANIFESTS["int8"]
    text = path.read_text().replace("64,", "64.0,")
    path.write_text(f"speech/{path.name}\r\n\r\n{text}", encoding)
    assert mlxq.inspect(path) == mlxq.inspect(folders / "int8")


@pytest.mark.parametrize(
    ("layout", "change", "finding"),
    [
        ("int8", {"i8ByteOffset": 10**12}, "gap of"),
        ("int8", {"i8ByteOffset": 0}, "overlap of"),
        ("int8", {"i8ByteOffset": -1}, "no place in the blob"),
        ("int8", {"scaleOffset": 1.5}, "no place in the blob"),
        ("int8", {"count": 3}, "its dims give 20480"),
        ("int8", {"dims": [64, -1]}, "no list of sizes"),
        ("int8", {"quant": "row"}, "the quant 'row'"),
        ("tq4_1s", {"file": "../outside.quant"}, "not a file of the manifest's folder"),
        ("tq4_1s", {"file": "/outside.quant"}, "not a file of the manifest's folder"),
        ("tq4_1s", {"file": "link.quant"}, "link to a file outside"),
        ("tq4_1s", {"file": "gone.quant"}, "gone.quant is missing"),
        ("tq4_1s", {"file": "model_embed_tokens_weight.quant"}, "share the file"),
        ("tq4_1s", {"name": "model_embed_tokens_weight"}, "listed twice"),
        ("tq4_1s", {"shape": [320, 32]}, "has 12,800 bytes, where the manifest needs 6,400"),
    ],
)
def test_a_damaged_manifest_is_reported_and_never_loaded(folders, tmp_path, layout, change, finding):
    folder = shutil.copytree(folders / layout, tmp_path / "copy")
    data = json.loads((folder / MANIFESTS[layout]).read_text())
    if layout == "int8":
        data["lm_head.weight"].update(change)
    else:
        (folder / "link.quant").symlink_to(
            shutil.copy(folder / "lm_head_weight.quant", tmp_path / "outside.quant")
        )
        next(item for item in data["tensors"] if item["name"] == "lm_head_weight").update(change)
    (folder / MANIFESTS[layout]).write_text(json.dumps(data))
    assert any(finding in text for text in mlxq.inspect(folder)["findings"])
    with pytest.raises(MlxqError, match=MANIFESTS[layout]):
        Source(folder)
