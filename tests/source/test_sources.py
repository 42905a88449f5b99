"""Model folders as people really have them: huge, half downloaded, or saved on Windows or a Mac."""

import json
import os
import re
from pathlib import Path

import mlx.core as mx
import pytest
from models import make_model

import mlxq
from mlxq.source.architecture import load_stock, load_tokenizer
from mlxq.source.checkpoint import Source
from mlxq.source.readers.lineage import lineage
from mlxq.source.tensors import INDEX

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 249000\n"


def test_lineage_follows_thousands_of_tensors():
    tensors = {f"e{i}": mx.zeros((4, 2)) for i in range(3000)}
    top, bottom = mx.split(tensors["e2998"], 2)
    stack = mx.stack([tensors[f"e{i}"] for i in range(2000)])
    half = mx.split(tensors["e2997"], 2)[1]
    origins = lineage(
        tensors, {"half": half, "stack": stack, "top": top, "shifted": bottom + 1, "same": tensors["e2999"]}
    )
    assert set(origins["stack"].sources) == {f"e{i}" for i in range(2000)}
    assert origins["half"].sources == ("e2997",)
    assert (origins["top"].sources, origins["top"].operations) == (("e2998",), {"Split"})
    assert origins["shifted"].sources == ("e2998",) and "Constant" in origins["shifted"].operations
    assert (origins["same"].sources, origins["same"].operations) == (("e2999",), set())


@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_moe"])
def test_one_block_is_read_from_its_own_shards(tmp_path, architecture):
    source = Source(make_model(tmp_path, architecture, shards=100, num_hidden_layers=11))
    whole = {name: array for name, array in source.weights().items() if name.startswith("model.layers.1.")}
    mx.eval(whole)
    index = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    for file in set(index.values()) - {file for name, file in index.items() if ".layers.1." in name}:
        (tmp_path / file).write_bytes(b"")
    block = dict(source.read(["model.layers.1"]))
    assert block.keys() == whole.keys() and all(mx.array_equal(block[name], whole[name]) for name in whole)


def test_reading_ahead_touches_the_bytes_of_those_tensors_alone(tmp_path, monkeypatch):
    source, seen = Source(make_model(tmp_path, "qwen3_moe", shards=2)), []
    monkeypatch.setattr(os, "preadv", lambda file, into, at: seen.append(os.pread(file, len(into[0]), at)))
    source.read_ahead(["model.layers.1.mlp.switch_mlp", "lm_head.weight"]).join()
    stored = {name: array for file in tmp_path.glob("*.safetensors") for name, array in mx.load(file).items()}
    wanted = [array for name, array in stored.items() if "1.mlp.experts" in name or "lm_head" in name]
    assert sorted(seen) == sorted(bytes(array) for array in wanted)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_marked_text_files_and_resource_forks_change_nothing(tmp_path, encoding):
    clean, marked = make_model(tmp_path / "clean", shards=2), make_model(tmp_path / "m [1]", shards=2)
    (marked / "generation_config.json").write_text('{"eos_token_id": [256, 258]}')
    for file in list(marked.iterdir()):
        if file.suffix == ".json":
            file.write_text(file.read_text(), encoding=encoding)
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    tokenizer, tokens = load_tokenizer(marked), mx.array([[1, 2, 3]])
    assert tokenizer.encode("a <|end|>") == load_tokenizer(clean).encode("a <|end|>")
    assert tokenizer.eos_token_ids == {256, 258}
    for model in (load_stock(marked), Source(marked).load()):
        assert mx.array_equal(model(tokens), load_stock(clean)(tokens))


def rewrite(folder, change):
    mx.eval(tensors := mx.load(folder / "model.safetensors"))
    mx.save_safetensors(folder / "model.safetensors", change(tensors))


def renamed(old, new):
    return lambda tensors: {re.sub(old, new, name): array for name, array in tensors.items()}


def beside(*names):
    return lambda tensors: tensors | dict.fromkeys(names, mx.ones(1))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(renamed("^", "_orig_mod."), id="compiled"),
        pytest.param(renamed(r"\.mlp", "._checkpoint_wrapped_module.mlp"), id="checkpointed"),
        pytest.param(renamed("model.embed_tokens", "lm_head"), id="the head alone of a tied pair"),
        pytest.param(beside("v_head.summary.bias", "model.layers.0.mlp._extra_state"), id="leftovers"),
    ],
)
def test_what_trainers_do_to_names_changes_nothing(tmp_path, change):
    mx.eval(expected := Source(make_model(tmp_path, "qwen2")).weights())
    rewrite(tmp_path, change)
    weights = Source(tmp_path).weights()
    assert weights.keys() == expected.keys() and all(mx.array_equal(weights[n], expected[n]) for n in weights)


def test_a_merged_model_may_keep_its_bases_bitsandbytes_settings(tmp_path, notices):
    make_model(tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert not Source(tmp_path).stored_grids and "plain floats" in notices()
    rewrite(tmp_path, lambda tensors: tensors | {"lm_head.weight.quant_state": mx.ones(8, mx.uint8)})
    with pytest.raises(mlxq.MlxqError, match="does not read bitsandbytes"):
        Source(tmp_path)


def test_a_classifier_and_a_training_runs_folder_are_named(tmp_path):
    folder = make_model(tmp_path / "checkpoint-5", architectures=["LlamaForSequenceClassification"])
    rewrite(folder, renamed("lm_head", "score"))
    for model, message in (folder, "is a classifier"), (tmp_path, "such as .*checkpoint-5"):
        with pytest.raises(mlxq.MlxqError, match=message):
            Source(model)


def test_gguf_is_named(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (tmp_path / "model-Q4_K_M.gguf", tmp_path):
        with pytest.raises(mlxq.MlxqError, match=r"GGUF.*safetensors model"):
            Source(model)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (make_model(tmp_path) / name).write_text(POINTER)
    with pytest.raises(mlxq.MlxqError, match=f"{name} is a Git LFS pointer"):
        load_tokenizer(Source(tmp_path).folder)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_stale_index_beside_whole_weights_is_passed_over(tmp_path, shards, notices):
    weights = Source(make_model(tmp_path, shards=shards)).weights()
    stale = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(weights)}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": stale}))
    assert Source(tmp_path).weights().keys() == weights.keys() and INDEX in notices()


def test_a_missing_shard_is_not_taken_for_a_stale_index(tmp_path):
    Path(make_model(tmp_path, shards=2), "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(mlxq.MlxqError, match="model-00002-of-00002"):
        Source(tmp_path)
