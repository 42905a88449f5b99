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
import psutil
import pytest
from models import contents, make_model, make_own_model

import mlxq
from mlxq.output.shards import ShardWriter, raw_bytes
from mlxq.output.workspace import workspace
from mlxq.pipeline.guards import long_run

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
        (lambda f: edit_config(f, hidden_size=None), "do not fit its config.json"),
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


@pytest.mark.parametrize("report", [True, False], ids=["by its report", "by its index"])
def test_force_replaces_only_what_the_folder_lists(tmp_path, report):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    (source / "LICENSE").write_text("Terms")
    mlxq.quantize(source, "8bit", out)
    if not report:
        (out / "mlxq-report.json").unlink()
    for name in (
        "train.py",
        "tokenizer_notes/a.txt",
        "model-mine.safetensors",
        "mlxq-notes.txt",
        ".git/HEAD",
    ):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
        with pytest.raises(mlxq.MlxqError, match=name):
            mlxq.quantize(source, "6bit", out, force=True)
        (out / name).unlink()
    for name in ("._config.json", ".DS_Store"):
        (out / name).write_text("macOS")
    (out / "README.md").write_text((out / "README.md").read_text() + "My own words.\n")
    mlxq.quantize(source, "6bit", out, method="rtn", force=True)
    assert ("My own words." in (out / "README.md").read_text()) == report


def test_the_source_is_known_under_any_name(tmp_path, monkeypatch):
    real = make_model(tmp_path / "real")
    (linked := tmp_path / "linked").mkdir()
    for path in real.iterdir():
        (linked / path.name).symlink_to(path)
    with pytest.raises(mlxq.MlxqError, match="holds the source"):
        mlxq.quantize(linked, "8bit", real, force=True)
    # As on a Mac: two spellings of one folder, which resolving does not bring together.
    (tmp_path / "REAL-").symlink_to(real)
    monkeypatch.setattr(Path, "resolve", lambda path, strict=False: path.absolute())
    with pytest.raises(mlxq.MlxqError, match="holds the source"):
        mlxq.quantize(real, "8bit", tmp_path / "REAL-", force=True)


def test_a_path_that_reads_as_a_pattern_works_and_is_named(tmp_path, notices):
    source, out = make_model(tmp_path / "Models [1]" / "source"), tmp_path / "Models [1]" / "o"
    mlxq.quantize(source, "8bit", out)
    assert "as a pattern" in notices() and mlxq.verify(out, source).findings == []


def no_work(stage, done, total):
    pytest.fail(f"{stage} began before the fault was found")


SHIFTING = """
Model.sanitize = lambda self, w: {k: v + 1 if "norm" in k else v for k, v in w.items()}
"""


def test_what_would_fail_at_the_end_fails_first(tmp_path):
    shifting = make_own_model(tmp_path / "shifting", lambda code: code + SHIFTING)
    with pytest.raises(mlxq.MlxqError, match=r"reload check.*changes .*norm"):
        mlxq.quantize(shifting, "4bit", tmp_path / "out", trust_remote_code=True, progress=no_work)
    source = make_model(tmp_path / "source")
    mlxq.quantize(source, "8bit", tmp_path / "carded")
    (tmp_path / "carded" / "README.md").write_text("---\nlicense: [\n---\n")
    (tmp_path / "file").touch()
    for output, message in (
        ("carded", "not valid YAML"),
        ("file/out", "Cannot write"),
        ("x" * 250, "too long"),
    ):
        for how in ({"recipe": "4bit"}, {"target_bits": 4}):
            with pytest.raises(mlxq.MlxqError, match=message):
                mlxq.quantize(source, output=tmp_path / output, force=True, progress=no_work, **how)
    with pytest.raises(mlxq.MlxqError, match="already holds a model"):
        mlxq.quantize(source, output=tmp_path / "carded", target_bits=4, progress=no_work)
    for files in ({"output": tmp_path / "file/r.json"}, {"report": tmp_path}):
        with pytest.raises(mlxq.MlxqError, match="Cannot write"):
            mlxq.search(source, target_bits=4, progress=no_work, **files)
    assert sorted(os.listdir(tmp_path)) == ["carded", "file", "shifting", "source"]


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        ("Checking", "[METAL] Command buffer execution failed: Caused GPU Timeout Error"),
        ("Calibrating", "[metal::malloc] Resource limit (499000) exceeded."),
    ],
)
def test_a_fault_of_the_device_keeps_the_finished_blocks(tmp_path, stage, fault):
    def fail(name, done, total):
        if name == stage and done >= 1:
            raise RuntimeError(fault)

    source, seen = make_model(tmp_path / "source"), []
    with pytest.raises(mlxq.MlxqError, match="work is kept"):
        mlxq.quantize(source, "4bit", tmp_path / "out", calibration_tokens=64, progress=fail)
    mlxq.quantize(source, "4bit", tmp_path / "out", calibration_tokens=64, progress=lambda *s: seen.append(s))
    assert all(done >= 1 for name, done, _ in seen if name == "Calibrating")


def test_a_mac_is_kept_awake_until_the_job_ends(tmp_path, monkeypatch):
    os.mkfifo(said := tmp_path / "said")
    (tmp_path / "caffeinate").write_text(f'#!/bin/sh\necho "$$ $*" > "{said}"\nexec sleep 600\n')
    (tmp_path / "caffeinate").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "platform", "darwin")
    with long_run():
        process, *flags = said.read_text().split()
        assert flags == ["-i", "-w", str(os.getpid())] and psutil.pid_exists(int(process))
    assert not psutil.pid_exists(int(process))


def test_weights_too_small_for_nvfp4_are_named(tmp_path, notices):
    def run(deviation):
        def shrink(weights):
            weights["lm_head.weight"] *= 8 * deviation

        source = make_model(tmp_path / str(deviation), edit=shrink)
        return mlxq.quantize(
            source, {"lm_head": {"mode": "nvfp4"}}, tmp_path / "out", method="rtn", force=True
        )

    assert not run(0.02)["notes"]
    assert "too small" in run(0.0038)["notes"][0] and "lm_head" in notices()
    with pytest.raises(mlxq.MlxqError, match=r"lm_head would be lost.*underflow"):
        run(0.001)


def test_a_tensor_of_two_gibibytes_has_its_bytes():
    rows = mx.zeros((266_240, 4096), mx.bfloat16)
    assert raw_bytes(rows).nbytes == 266_240 * 4096 * 2
    assert bytes(raw_bytes(mx.array([[1, 2], [3, 4]], mx.bfloat16).T)) == b"\x80?@@\x00@\x80@"


def test_two_runs_cannot_share_an_output(tmp_path):
    source = make_model(tmp_path / "source")
    with workspace(tmp_path / "out"), pytest.raises(mlxq.MlxqError, match="Another run"):
        mlxq.quantize(source, "8bit", tmp_path / "out")


def test_free_disk_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(1000))
    with pytest.raises(mlxq.MlxqError, match="MB free"):
        mlxq.quantize(make_model(tmp_path / "source"), "8bit", tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def test_the_disk_check_counts_the_gradient_files(tmp_path, monkeypatch):
    def note(*_):
        used.append(sum(file.stat().st_size for file in tmp_path.glob(".out*/*.safetensors")))

    source, used = make_model(tmp_path / "source", num_hidden_layers=6), []
    options = {"method": "tuned", "calibration_tokens": 2048}
    with pytest.raises(KeyboardInterrupt):
        mlxq.quantize(
            source,
            "4bit",
            tmp_path / "out",
            **options,
            progress=lambda *step: (note(), stop_at("Gradients", 8)(*step)),
        )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(max(used)))
    with pytest.raises(mlxq.MlxqError, match="MB free"):
        mlxq.quantize(source, "4bit", tmp_path / "other", progress=no_work, **options)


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


@pytest.mark.parametrize("pattern", ["self.safetensors", "*"])
def test_a_saved_state_whose_second_half_is_zeroed_is_made_again(tmp_path, pattern, notices):
    source = make_model(tmp_path / "source")
    options = {"method": "tuned", "calibration": "self", "calibration_tokens": 64}
    mlxq.quantize(source, "3bit", tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        mlxq.quantize(source, "3bit", tmp_path / "out", progress=stop_at("Gradients", 6), **options)
    for file in filter(Path.is_file, tmp_path.glob(f".out*/**/{pattern}")):
        if file.name != "inputs":
            data = file.read_bytes()
            file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    mlxq.quantize(source, "3bit", tmp_path / "out", **options)
    assert "is damaged" in notices() and contents(tmp_path / "out") == contents(tmp_path / "whole")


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


def test_work_on_other_calibration_text_is_not_resumed(tmp_path, notices):
    source, text = make_model(tmp_path / "source"), tmp_path / "text.txt"
    options = {"calibration": text, "calibration_tokens": 128}
    text.write_text("one two three " * 40)
    with pytest.raises(KeyboardInterrupt):
        mlxq.quantize(source, "4bit", tmp_path / "out", progress=stop_at("Calibrating", 1), **options)
    text.write_text("ten six seven " * 40)
    mlxq.quantize(source, "4bit", tmp_path / "out", **options)
    mlxq.quantize(source, "4bit", tmp_path / "whole", **options)
    assert "Starting afresh" in notices() and contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_result_that_fails_the_last_check_is_not_installed(tmp_path, monkeypatch):
    write = ShardWriter.write

    def spoiled(self, name, array):
        write(self, name, array * mx.nan if name == f"{UP}.scales" else array)

    monkeypatch.setattr(ShardWriter, "write", spoiled)
    with pytest.raises(mlxq.MlxqError, match="fails its checks"):
        mlxq.quantize(make_model(tmp_path / "source"), "8bit", tmp_path / "out")
    assert not (tmp_path / "out").exists()


FULL_DISK = """
import errno, os, sys, tempfile
from mlxq.cli import main
from mlxq.output.shards import ShardWriter

def full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")

write = ShardWriter.write
if sys.argv[1] == "output":
    ShardWriter.write = lambda self, name, a: (full if "up_proj" in name else write)(self, name, a)
else:
    tempfile.mkdtemp = full
main(["quantize", "source", "--bits", "4", "--calibration-tokens", "64"])
"""


@pytest.mark.parametrize("disk", ["output", "temporary"])
def test_a_full_disk_gets_one_message(tmp_path, disk):
    make_model(tmp_path / "source", "qwen3_moe")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLX")}
    command = [sys.executable, "-c", FULL_DISK, disk]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("Error") == 1, done.stderr
    assert "Traceback" not in done.stderr and "disk" in done.stderr.splitlines()[-1]
