"""Bad input, interruptions and outputs that must not be lost."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from itertools import count
from pathlib import Path

import mlx.core as mx
import pytest
from models import contents, make_model

import mlxq
from mlxq.checkpoint.shards import ShardWriter
from mlxq.checkpoint.workspace import workspace

UP = "model.layers.1.mlp.up_proj"


def set_values(name, *values):
    def edit(weights):
        flat = weights[name].reshape(-1)
        flat[: len(values)] = mx.array(values)
        weights[name] = flat.reshape(weights[name].shape)

    return edit


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


@pytest.mark.parametrize("method", ["rtn", "calibrated"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_values(f"{UP}.weight", mx.nan), f"{UP}.weight holds NaN"),
        (set_values("model.norm.weight", mx.inf), "model.norm.weight holds NaN or infinite"),
        (set_values(f"{UP}.weight", 6e4, -6e4), f"{UP} .* overflows"),
    ],
)
def test_bad_values_are_named_and_leave_nothing(tmp_path, edit, message, method):
    source = make_model(tmp_path / "source", dtype=mx.float16, edit=edit)
    with pytest.raises(mlxq.MlxqError, match=message):
        mlxq.quantize(source, "4bit", tmp_path / "out", method=method)
    assert os.listdir(tmp_path) == ["source"]


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / SHARD, 5000), f"{SHARD} is truncated"),
        (lambda f: os.truncate(f / SHARD, 3), f"{SHARD} is truncated"),
        (lambda f: (f / SHARD).unlink(), SHARD),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").unlink(), "config.json"),
        (lambda f: edit_config(f, model_type="wombat"), "does not know the architecture 'wombat'"),
        (lambda f: edit_config(f, hidden_size=None), "config.json does not describe"),
        (lambda f: edit_config(f, num_hidden_layers=1), "do not fit its config.json"),
        (lambda f: edit_config(f, model_file="../x.py"), "not a file of that folder"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer"),
    ],
)
def test_a_damaged_source_is_named_and_leaves_nothing(tmp_path, damage, message):
    damage(source := make_model(tmp_path / "source", shards=2))
    with pytest.raises(mlxq.MlxqError, match=message):
        mlxq.quantize(source, "4bit", tmp_path / "out", method="rtn")
    assert os.listdir(tmp_path) == ["source"]


def test_an_output_is_replaced_only_when_asked_and_only_if_it_is_a_model(tmp_path, notices):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    mlxq.quantize(source, "4bit", out, method="rtn")
    before = contents(out)
    mlxq.quantize(source, "4bit", out, method="rtn")
    assert "already holds the result" in notices()
    with pytest.raises(mlxq.MlxqError, match="force=True"):
        mlxq.quantize(source, "8bit", out)
    with pytest.raises(mlxq.MlxqError, match="NaN"):
        mlxq.quantize(
            make_model(tmp_path / "bad", edit=set_values(f"{UP}.weight", mx.nan)), "8bit", out, force=True
        )
    for target in (source, tmp_path):
        with pytest.raises(mlxq.MlxqError, match="holds the source"):
            mlxq.quantize(source, "8bit", target, force=True)
    (out / "thesis.tex").write_text("mine")
    with pytest.raises(mlxq.MlxqError, match=r"thesis\.tex"):
        mlxq.quantize(source, "8bit", out, force=True)
    (out / "thesis.tex").unlink()
    assert contents(out) == before
    assert mlxq.quantize(source, "8bit", out, force=True)["modules"][UP]["bits"] == 8


def test_two_runs_cannot_share_an_output(tmp_path):
    source = make_model(tmp_path / "source")
    with workspace(tmp_path / "out"), pytest.raises(mlxq.MlxqError, match="Another run"):
        mlxq.quantize(source, "8bit", tmp_path / "out")


def test_free_disk_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(1000))
    with pytest.raises(mlxq.MlxqError, match="MB free"):
        mlxq.quantize(make_model(tmp_path / "source"), "8bit", tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def fail_at(monkeypatch, owner, name, turn, error):
    original, calls = getattr(owner, name), count(1)

    def failing(*args, **kwargs):
        if next(calls) == turn:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


def test_a_full_disk_loses_no_work(tmp_path, monkeypatch, notices):
    source = make_model(tmp_path / "source")
    mlxq.quantize(source, "8bit", tmp_path / "whole")
    fail_at(monkeypatch, ShardWriter, "write", 20, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(mlxq.MlxqError, match="disk filled up"):
        mlxq.quantize(source, "8bit", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    mlxq.quantize(source, "8bit", tmp_path / "out")
    assert "Going on" in notices() and contents(tmp_path / "out") == contents(tmp_path / "whole")


def stop_at(stage, at):
    def progress(name, done, total):
        if name == stage and done >= at:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    ("method", "stage", "at"),
    [
        *(("calibrated", "Calibrating", at) for at in range(5)),
        ("tuned", "Gradients", 6),
        ("tuned", "Calibrating", 2),
    ],
)
def test_calibration_goes_on_from_its_last_block(tmp_path, method, stage, at):
    source, recipe = (
        make_model(
            tmp_path / "source",
            "gpt_oss",
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "full_attention"],
        ),
        {"*": 3, "$tuning": {"iters": 2}},
    )
    options = {"method": method, "calibration_tokens": 128}
    mlxq.quantize(source, recipe, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        mlxq.quantize(source, recipe, tmp_path / "out", progress=stop_at(stage, at), **options)
    seen = []
    mlxq.quantize(source, recipe, tmp_path / "out", progress=lambda *step: seen.append(step), **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    if stage == "Calibrating":
        assert all(done >= at for name, done, _ in seen if name == stage)


def test_other_inputs_and_damaged_work_are_not_resumed(tmp_path, notices):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        mlxq.quantize(source, "8bit", out, progress=stop_at("Checking", 1))
    make_model(source, seed=1)
    with pytest.raises(KeyboardInterrupt):
        mlxq.quantize(source, "8bit", out, progress=stop_at("Checking", 1))
    assert "Starting afresh" in notices()
    with next(tmp_path.glob(".out*/model/model.safetensors")).open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"\x01" * 100)
    mlxq.quantize(source, "8bit", out)
    mlxq.quantize(source, "8bit", tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("turn", [1, 2, 3])
def test_an_interruption_while_replacing_loses_neither_folder(tmp_path, monkeypatch, turn):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    mlxq.quantize(source, "8bit", tmp_path / "whole")
    mlxq.quantize(source, "4bit", out, method="rtn")
    fail_at(monkeypatch, Path, "rename", turn, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        mlxq.quantize(source, "8bit", out, force=True)
    with pytest.raises(mlxq.MlxqError, match="force=True"):
        mlxq.quantize(source, "8bit", out)
    assert mlxq.verify(out).findings == []
    mlxq.quantize(source, "8bit", out, force=True)
    assert contents(out) == contents(tmp_path / "whole")


KILLED = """
import os, signal, sys, mlxq
def progress(stage, done, total):
    if stage == "Calibrating" and done == 1:
        os.kill(os.getpid(), signal.SIGKILL)
mlxq.quantize(sys.argv[1], "3bit", sys.argv[2], calibration_tokens=128, progress=progress)
"""


def test_a_killed_process_is_taken_up_by_another(tmp_path):
    source = make_model(tmp_path / "source", "qwen2_moe")
    assert (
        subprocess.run([sys.executable, "-c", KILLED, source, tmp_path / "out"]).returncode == -signal.SIGKILL
    )
    assert not (tmp_path / "out").exists()
    for name in ("out", "whole"):
        mlxq.quantize(source, "3bit", tmp_path / name, calibration_tokens=128)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path)) == ["out", "source", "whole"]
