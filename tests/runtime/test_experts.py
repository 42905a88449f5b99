"""Experts on disk give the values of experts in memory, within the memory that was given."""

import json
import os
import re
import shutil
import threading

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from click.testing import CliRunner
from foreign_checkpoints import gptq, make_pair
from mixed_models import make_mixed
from mlx_lm.models.cache import make_prompt_cache
from models import make_model
from on_disk import slots_for
from serving import client_of, serving

import mlxq
from mlxq.cli import main
from mlxq.progress import silent
from mlxq.routing import measure_routing
from mlxq.runtime import memory, reader
from mlxq.runtime.loading import load, open_for_running
from mlxq.runtime.settings import completed

TOKENS = mx.array(np.random.default_rng(0).integers(0, 256, (3, 40)))
MANY = {"num_experts": 16, "num_local_experts": 16, "dtype": mx.float32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_mixed(tmp_path_factory.mktemp("moe") / "tiny", "qwen3_moe", **MANY)


def loaded(folder, **settings):
    settings = completed(settings)
    return load(open_for_running(folder, settings, None, False), settings, silent)


def logits(model):
    """Of a batch of prompts and its next steps, and then of one reply. Nothing is evaluated on the way."""
    found = []
    for rows in (TOKENS, TOKENS[:1]):
        cache = make_prompt_cache(model)
        found += [model(part, cache=cache).flatten() for part in mx.split(rows, range(32, 40), 1)]
    return np.array(mx.concatenate(found))


def on_disk(folder, share, **settings):
    with slots_for(share):
        model = loaded(folder, **settings)
    with model.running():
        return logits(model.model)


@pytest.mark.parametrize("kernels", ["stock", "compiled"])
@pytest.mark.parametrize(("architecture", "share"), [("qwen3_moe", 0), ("qwen3_moe", 0.5), ("gpt_oss", 0.2)])
def test_mixed_formats_and_biases_give_the_resident_logits(tmp_path, request, architecture, share, kernels):
    expected = logits(loaded(make_mixed(tmp_path, architecture, **MANY)).model)
    if kernels == "compiled":
        request.getfixturevalue("stand_ins")
    np.testing.assert_allclose(on_disk(tmp_path, share), expected, atol=1e-4)


def test_experts_stored_one_by_one_or_fused(tmp_path):
    apart = make_model(tmp_path / "apart", "qwen3_moe", shards=3, **MANY)
    fused = make_model(tmp_path / "fused", "granitemoe", **MANY)
    weights = mx.load(str(fused / "model.safetensors"))
    for layer in range(2):
        moe = f"model.layers.{layer}.block_sparse_moe"
        gate, up, down = (
            weights.pop(f"{moe}.switch_mlp.{name}_proj.weight") for name in ("gate", "up", "down")
        )
        weights |= {
            f"{moe}.input_linear.weight": mx.concatenate([gate, up], 1),
            f"{moe}.output_linear.weight": down,
        }
    mx.eval(weights)
    mx.save_safetensors(str(fused / "model.safetensors"), weights)
    for folder in (apart, fused):
        np.testing.assert_allclose(on_disk(folder, 0.2), logits(mlx_lm.load(str(folder))[0]), atol=1e-4)


def test_an_adapter_on_the_experts_and_a_quantized_cache(folder, tmp_path):
    path, lora = "model.layers.1.mlp.switch_mlp.up_proj", {"rank": 2, "scale": 2.0, "dropout": 0}
    config = {"num_layers": 1, "lora_parameters": lora | {"keys": ["mlp.switch_mlp.up_proj"]}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    a, b = mx.random.normal((2, 16, 2, 64), key=mx.random.key(0)) / 4
    mx.save_safetensors(
        str(tmp_path / "adapters.safetensors"), {f"{path}.lora_a": a, f"{path}.lora_b": b.swapaxes(1, 2)}
    )
    expected = logits(mlx_lm.load(str(folder), adapter_path=str(tmp_path))[0])
    assert np.abs(expected - on_disk(folder, 0.2)).max() > 0.1
    np.testing.assert_allclose(on_disk(folder, 0.2, adapter_path=tmp_path), expected, atol=1e-4)
    settings = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0, "max_tokens": 8}
    whole = mlxq.generate(folder, "hi", **settings)
    with slots_for(0.2):
        assert mlxq.generate(folder, "hi", **settings).tokens == whole.tokens


def test_a_prompt_reads_each_expert_once_and_keeps_the_most_used(folder, monkeypatch):
    with slots_for(0.5):
        model = loaded(folder)
    reads, fill = [], reader._fill
    monkeypatch.setattr(
        reader, "_fill", lambda file, offset, out: (reads.append(offset), fill(file, offset, out))
    )
    mx.eval(model.model(mx.concatenate([TOKENS.reshape(1, -1)] * 4, 1)))
    assert 0 < len(reads) == len(set(reads))
    for slots in model.memory.experts._slots:
        assert set(np.argsort(-slots._scores)[:6]) <= set(slots._held)


def test_the_simulation_misses_what_the_slots_miss(folder):
    routes = np.argsort(np.random.default_rng(0).random((1, 60, 16)) * np.linspace(1, 4, 16))[..., :2]
    routing = measure_routing(routes, 16)
    routing_of = {f"model.layers.{layer}.mlp.switch_mlp": routing for layer in range(2)}
    with slots_for(0.5), pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlxq.runtime.experts._reported_routing", lambda _: routing_of)
        slots = loaded(folder).memory.experts._slots[0]
    for chosen in routes[0]:
        slots(mx.ones((1, 64)), mx.array(chosen[None]))
    rate = routing["miss_rates"][routing["slots"].index(len(slots))]
    assert slots.traffic.missed / routes.size == pytest.approx(rate, abs=1e-4) and 0 < rate < 0.4


def test_the_limit_decides_the_share_or_names_the_least(folder, monkeypatch, notices):
    monkeypatch.setattr(memory, "process_bytes", lambda: 0)
    settings = {"max_tokens": 8, "ignore_chat_template": True}
    whole, size = (
        mlxq.generate(folder, "hi", max_memory="1GB", **settings),
        (folder / "model.safetensors").stat().st_size,
    )
    assert whole.expert_hit_rate is None and not notices()
    limit = size + 200_000  # the caches take 0.27 MB
    reply = mlxq.generate(folder, "hi", max_memory=limit, **settings)
    assert reply.tokens == whole.tokens and 0 < reply.expert_hit_rate < 1 and reply.read_per_token > 0
    assert re.search(r"stay on disk, with \d+% of them in memory", notices())
    result = CliRunner().invoke(
        main, ["generate", str(folder), "-p", "hi", "-m", "8", "--max-memory", "100kB"]
    )
    least = re.search(r"even with its experts on disk. Give --max-memory (\w+)", result.stderr)[1]
    assert mlxq.generate(folder, "hi", max_memory=least, **settings).tokens == whole.tokens
    monkeypatch.setattr(memory, "_limit", lambda given: (limit, 0))
    assert mlxq.generate(folder, "hi", **settings).expert_hit_rate == reply.expert_hit_rate
    monkeypatch.setattr(memory, "_limit", lambda given: (1000, 0))
    assert mlxq.generate(folder, "hi", **settings).tokens == whole.tokens and "may run slowly" in notices()


def test_a_long_chat_takes_memory_from_the_slots(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "process_bytes", lambda: 0)
    model = make_model(tmp_path, "qwen3_moe", **MANY | {"num_experts": 128, "max_position_embeddings": 8192})
    chat, whole = mlxq.chat(model, max_memory="11MB", max_tokens=3), mlxq.chat(model, max_tokens=3)
    before = chat._loaded.memory.experts.nbytes
    assert chat.say("a" * 1100).tokens == whole.say("a" * 1100).tokens
    assert chat._loaded.memory.experts.nbytes < before
    with pytest.raises(mlxq.MlxqError, match="within `max_memory`"):
        chat.say("a" * 6000)


def test_a_foreign_source_is_told_to_be_quantized(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    source, *_ = make_pair(tmp_path, settings, lambda rng, _, shape: gptq(rng, shape), "qwen3_moe")
    with pytest.raises(mlxq.MlxqError, match="if it were an MLX folder"):
        mlxq.generate(source, "hi", max_memory="1MB")


def test_a_folder_that_only_mlx_lm_reads(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise mlxq.MlxqError("It has a global scale, which only a GPU runs.")

    monkeypatch.setattr("mlxq.source.opening.Source", refuse)
    np.testing.assert_allclose(on_disk(folder, 0.2), logits(mlx_lm.load(str(folder))[0]), atol=1e-4)


def overwrite(file):
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))


def replace(file):
    os.replace(shutil.copy2(file, file.with_name("new")), file)


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 9000), overwrite, replace])
def test_a_damaged_shard_ends_the_reply(folder, tmp_path, damage, monkeypatch):
    monkeypatch.setattr(reader, "_SHARE_BYTES", 1)
    copy = shutil.copytree(folder, tmp_path / "copy")
    with slots_for(0.2):
        chat = mlxq.chat(copy, max_tokens=4)
    chat.say("one")
    damage(copy / "model.safetensors")
    for _ in range(2):
        with pytest.raises(mlxq.MlxqError, match=r"Cannot read experts from .*model\.safetensors"):
            chat.say("two")


def test_an_interrupt_leaves_no_thread_and_no_wrong_slot(folder, monkeypatch):
    monkeypatch.setattr(reader, "_SHARE_BYTES", 1)
    with slots_for(0.2):
        chat = mlxq.chat(folder, max_tokens=4)

    def interrupted(file, offset, out):
        out[:] = 255
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reader, "_fill", interrupted)
        chat.say("one")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mlxq-reads")]
    assert chat.say("one").tokens == mlxq.generate(folder, "one", max_tokens=4).tokens


def test_the_server_runs_from_disk(folder):
    expected = mlxq.generate(folder, "hi", ignore_chat_template=True, max_tokens=8).text
    with slots_for(0.2), serving(folder) as url:
        assert (
            client_of(url).completions.create(model="any", prompt="hi", max_tokens=8).choices[0].text
            == expected
        )
