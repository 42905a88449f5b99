"""`quantize` and `search` on several ranks, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import mlx.core as mx
import pytest
from models import make_model
from ports import two_free_ports

import mlxq

TOKENS = 1024

LAUNCHED = """
import os, sys
import mlxq
from mlxq.cli import main

def die(stage, done, total):
    if (stage, done) == ("Calibrating", 1):
        os.kill(int(open("rank1.pid").read()), 9)

open(f"rank{os.environ['MLX_RANK']}.pid", "w").write(str(os.getpid()))
source, flags = sys.argv[1], ["--calibration-tokens", sys.argv[2]]
main(["quantize", source, "-r", "3bit", "-o", "shared", *flags], standalone_mode=False)
main(["search", source, "--target-bits", "4", "-o", "shared.json", *flags], standalone_mode=False)
try:
    mlxq.quantize(source, "3bit", "killed", calibration_tokens=int(sys.argv[2]), progress=die)
except mlxq.MlxqError as error:
    sys.exit(str(error))
"""

APART = """
import sys
import mlxq

for model, output in ("other", "refused"), ("absent", "refused"), ("model", sys.argv[1]):
    try:
        print(mlxq.quantize(model, "3bit", output, calibration_tokens=int(sys.argv[2])) is None)
    except mlxq.MlxqError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launch") / "source"
    return make_model(folder, "qwen2_moe", dtype=mx.float32, max_position_embeddings=256)


@pytest.fixture(scope="module")
def alone(source):
    mlxq.quantize(source, "3bit", source.with_name("alone"), calibration_tokens=TOKENS)
    return source.with_name("alone")


@pytest.fixture(scope="module")
def launched(source):
    """Two ranks make a folder and a recipe, and then rank 1 is killed after the first block of another."""
    (folder := source.parent).joinpath("rank.py").write_text(LAUNCHED)
    launch = shutil.which("mlx.launch", path=Path(sys.executable).parent) or "mlx.launch"
    command = [
        launch,
        *f"--backend ring --hosts 127.0.0.1 -n 2 --starting-port {two_free_ports()} --".split(),
    ]
    idle, writer = os.pipe()  # mlx.launch spins on an input that has ended
    with open(idle) as stdin, open(writer, "w"):
        return subprocess.run(
            [*command, sys.executable, "rank.py", source, str(TOKENS)],
            cwd=folder,
            env=os.environ | {"XDG_CACHE_HOME": str(folder / "cache")},
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=600,
        )


def kl_ratio(folder, alone, source):
    ours, theirs = mlxq.evaluate([folder, alone], source, windows=4)
    return ours["kl"] / theirs["kl"]


def test_two_ranks_are_as_good_as_one_and_speak_once(launched, source, alone):
    assert launched.stdout.count("shared: ") == launched.stdout.count("Total: ") == 1, launched.stderr
    assert kl_ratio(source.with_name("shared"), alone, source) == pytest.approx(1, abs=0.1)
    found = mlxq.search(source, target_bits=4, calibration_tokens=TOKENS)
    shared = mlxq.plan(source, source.with_name("shared.json"))
    harm = sum(found.harms[row.module.path][row.grid] for row in shared.rows if row.grid)
    assert harm == pytest.approx(found.predicted_kl, rel=0.05)


def test_after_a_rank_is_killed_one_rank_goes_on(launched, source, alone, tmp_path, notices):
    assert "Rank 0 of 2 stops" in launched.stderr and "Traceback" not in launched.stderr
    shutil.copytree(source.with_name(".killed.mlxq-partial"), tmp_path / ".out.mlxq-partial")
    mlxq.quantize(source, "3bit", tmp_path / "out", calibration_tokens=TOKENS)
    assert "Going on" in notices() and kl_ratio(tmp_path / "out", alone, source) == pytest.approx(1, abs=0.1)
    ours, shared = (
        mx.load(str(f / "model.safetensors")) for f in (tmp_path / "out", source.with_name("shared"))
    )
    assert all(mx.array_equal(ours[name], shared[name]) for name in ours if ".layers.0." in name)


def test_three_ranks_with_disks_of_their_own_go_on_and_notice_another_model(
    launched, source, alone, tmp_path
):
    with ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
        ]
    (tmp_path / "hosts").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    shutil.copytree(source.with_name(".killed.mlxq-partial"), tmp_path / "0" / ".out.mlxq-partial")
    ranks = []
    for rank in range(3):
        shutil.copytree(source, (home := tmp_path / str(rank)) / "model")
        make_model(home / "other", seed=rank // 2)
        if rank != 1:
            make_model(home / "absent")
        environment = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(tmp_path / "hosts")}
        command = [sys.executable, "-c", APART, "out", str(TOKENS)]
        ranks.append(subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True))
    first, second, _ = (rank.communicate(timeout=600)[0].splitlines() for rank in ranks)
    assert "Rank 2 has another model" in first[0] and "Rank 1 cannot take part" in first[1]
    assert "failed on rank 0" in second[0] and (first[2], second[2]) == ("False", "True")
    assert sorted(path.name for path in (tmp_path / "1").iterdir()) == ["model", "other"]
    assert kl_ratio(tmp_path / "0" / "out", alone, source) == pytest.approx(1, abs=0.1)
