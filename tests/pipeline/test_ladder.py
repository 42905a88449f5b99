"""Several sizes from one measurement."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from click.testing import CliRunner
from models import contents, make_model

import mlxq
from mlxq.cli import main

QUICK = {"calibration_tokens": 128, "method": "rtn", "windows": 1}
NAMES = ["tiny-3.5bit", "tiny-4.5bit", "tiny-6bit"]

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # within huggingface_hub


class Stages(list):
    def __call__(self, stage, done, total):
        self.append(stage)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(
        tmp_path_factory.mktemp("ladder") / "tiny", dtype=mx.float32, max_position_embeddings=128
    )


@pytest.fixture(scope="module")
def rungs(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(source.parent / "cache"))
        return mlxq.ladder(source, source.parent / "out", target_bits="6, 3.5,4.5,6.0", **QUICK)


@pytest.fixture
def made(source, rungs, tmp_path, monkeypatch):
    """A copy of the finished ladder, with its measurement in the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(source.parent / "cache"))
    return shutil.copytree(source.parent / "out", tmp_path / "out")


def test_each_rung_is_what_quantize_makes_and_kl_falls_as_size_rises(source, rungs, made, tmp_path):
    assert [rung.folder.name for rung in rungs] == sorted(path.name for path in made.iterdir()) == NAMES
    assert [rung.bits_per_weight for rung in rungs] == pytest.approx([3.5, 4.5, 6], rel=0.02)
    assert rungs[0].kl > rungs[1].kl > rungs[2].kl > 0
    alone = mlxq.quantize(
        source, output=tmp_path / "a", target_bits=4.5, method="rtn", calibration_tokens=128
    )
    assert json.loads((made / NAMES[1] / "mlxq-report.json").read_text())["files"] == alone["files"]
    assert mlxq.evaluate(tmp_path / "a", source, windows=1)[0]["kl"] == pytest.approx(rungs[1].kl)


def test_the_baseline_is_mlx_quantize_at_the_same_size(source, rungs, tmp_path):
    plain, model = shutil.copytree(rungs[0].folder, tmp_path / "plain"), mlx_lm.load(str(source))[0]
    grids = json.loads((plain / "config.json").read_text())["quantization"]
    nn.quantize(model, class_predicate=lambda path, _: grids.get(path, False))
    model.save_weights(str(plain / "model.safetensors"))
    (result,) = mlxq.evaluate(plain, source, windows=1)
    assert (result["bytes"], result["kl"]) == (rungs[0].nbytes, pytest.approx(rungs[0].plain_kl))


def test_each_card_shows_every_sibling(rungs):
    for rung in rungs:
        card = (rung.folder / "README.md").read_text()
        assert f"**{rung.folder.name}** (this one)" in card and "## Quality" in card
        assert all(other.folder.name in card and f"{other.plain_kl:.4f}" in card for other in rungs)
        assert (rung.folder / "mlxq-ladder.png").read_bytes().startswith(b"\x89PNG")
        assert not mlxq.verify(rung.folder).findings


def test_a_second_run_does_only_what_is_missing(source, made):
    before, stages = contents(made), Stages()
    mlxq.ladder(source, made, target_bits=[3.5, 4.5, 6], progress=stages, **QUICK)
    assert stages == [] and contents(made) == before
    shutil.rmtree(made / NAMES[1])
    mlxq.ladder(source, made, target_bits=[3.5, 4.5, 6], progress=stages, **QUICK)
    assert set(stages) == {"Quantizing (4.5 bits)", "Checking (4.5 bits)", "Scoring (4.5 bits)", "Scoring"}
    assert contents(made) == before
    again = mlxq.ladder(source, made, target_bits=3.5, **QUICK | {"windows": 2})
    assert "256 tokens" in (again[0].folder / "README.md").read_text()


def test_a_rung_that_fails_stops_no_other(source, made):
    shutil.rmtree(made / NAMES[0])
    (made / NAMES[1] / "notes.txt").write_text("mine")
    flags = "--target-bits 1,3.5,4.5 --fit 8GB --method rtn --calibration-tokens 128 --windows 1"
    arguments = ["ladder", str(source), "-o", str(made), *flags.split()]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 1 and "tiny-1bit: tiny cannot be made as small" in result.stderr
    assert "holds files that are not a model's (notes.txt)" in result.stderr
    shown = [line.split()[0].rpartition("/")[2] for line in result.stdout.splitlines()[1:]]
    assert shown == [NAMES[0], "tiny-fit-8GB"]
    assert (made / NAMES[1] / "notes.txt").read_text() == "mine" and not (made / "tiny-1bit").exists()


def test_an_upload_that_fails_stops_no_other_and_is_made_up_for(source, made, hub):
    options = {"target_bits": [3.5, 6], "upload_to": "me", **QUICK}
    hub.faults["commit"].append(400)
    with pytest.raises(mlxq.MlxqError, match=f"(?s){NAMES[0]}: .*Finished.*{NAMES[2]}") as error:
        mlxq.ladder(source, made, **options)
    assert [bool(rung.url) for rung in error.value.rungs] == [False, True]
    assert all(rung.url for rung in mlxq.ladder(source, made, **options))
    for name, other in (NAMES[::2], NAMES[::-2]):
        repo = hub.repos[f"me/{name}"]
        assert repo["model.safetensors"] == (made / name / "model.safetensors").read_bytes()
        assert f"(https://huggingface.co/me/{other})" in repo["README.md"].decode()
        assert "mlxq-ladder.png" in repo


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "Give the sizes"),
        ({"target_bits": "3.5;4"}, "commas between"),
        ({"target_bits": 4, "context": 100}, "only with"),
        ({"target_bits": 4, "text": "missing.txt"}, "missing.txt"),
        ({"target_bits": 4, "upload_to": "me/repo"}, "user or organization"),
    ],
)
def test_what_would_fail_late_fails_first(source, tmp_path, hub, given, message):
    with pytest.raises(mlxq.MlxqError, match=message):
        mlxq.ladder(source, tmp_path / "out", progress=pytest.fail, **given)
    assert not (tmp_path / "out").exists()
