"""The default with a target: calibration, then a short distillation where it pays and fits."""

import pytest
from models import make_model

import mlxq
from mlxq.errors import MlxqError
from mlxq.methods.distilled import costs
from mlxq.methods.distilled import method as distillation
from mlxq.walk.costs import Cost

FEW = {"calibration_tokens": 256}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto") / "source"
    return make_model(folder, "qwen3_moe", max_position_embeddings=32, num_hidden_layers=1)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def too_large(monkeypatch):
    monkeypatch.setattr(costs.TrainingCostModel, "training_cost", lambda *_: Cost(500 * 10**9, 0, 0))


def test_a_small_target_is_distilled_and_its_recipe_gives_the_same_weights(source, tmp_path):
    report = mlxq.quantize(source, output=tmp_path / "target", target_bits=3.5, **FEW)
    assert report["method"] == "distilled"
    assert report["distillation"]["kl_after"] < report["distillation"]["kl_before"]
    found = mlxq.search(source, target_bits=3.5, **FEW)
    mlxq.quantize(source, found.recipe, tmp_path / "searched", **FEW)
    mlxq.quantize(source, tmp_path / "target" / "mlxq-recipe.json", tmp_path / "rebuilt")
    assert weights(tmp_path / "target") == weights(tmp_path / "searched") == weights(tmp_path / "rebuilt")


def test_a_method_that_is_named_is_kept_with_a_target(source, tmp_path):
    report = mlxq.quantize(source, output=tmp_path / "out", target_bits=3.5, method="calibrated", **FEW)
    assert report["method"] == "calibrated" and "distillation" not in report


def test_four_bits_are_only_calibrated_unless_training_tokens_are_given(source, tmp_path):
    for method in ("auto", "calibrated"):
        mlxq.quantize(source, {"*": 4}, tmp_path / method, method=method, **FEW)
    assert weights(tmp_path / "auto") == weights(tmp_path / "calibrated")
    report = mlxq.quantize(source, {"*": 4}, tmp_path / "asked", method="auto", distil_tokens=1024, **FEW)
    assert report["distillation"]["tokens"] == 1024
    rebuilt = mlxq.quantize(source, tmp_path / "asked" / "mlxq-recipe.json", tmp_path / "rebuilt")
    assert rebuilt["distillation"] == report["distillation"]


def test_a_model_too_large_to_train_is_calibrated_and_the_report_says_why(
    source, tmp_path, monkeypatch, notices
):
    too_large(monkeypatch)
    planned = mlxq.plan(source, {"*": 2}, method="auto", max_memory="2GB", **FEW).estimate
    assert planned.obstacle is None and "Not distilled" in notices()
    report = mlxq.quantize(source, {"*": 2}, tmp_path / "auto", method="auto", max_memory="2GB", **FEW)
    mlxq.quantize(source, {"*": 2}, tmp_path / "calibrated", **FEW)
    assert weights(tmp_path / "auto") == weights(tmp_path / "calibrated")
    assert report["method"] == "calibrated"
    assert any(note.startswith("Not distilled, since that needs 5") for note in report["notes"])


def test_a_model_without_gradients_is_calibrated(source, tmp_path, monkeypatch):
    def refuse(*_):
        raise MlxqError("no gradients")

    monkeypatch.setattr(distillation, "_check_gradients", refuse)
    report = mlxq.quantize(source, {"*": 2}, tmp_path / "out", method="auto", **FEW)
    assert report["method"] == "calibrated" and any("gradients" in note for note in report["notes"])


def test_a_run_killed_in_training_keeps_its_calibration_under_a_smaller_budget(source, tmp_path, monkeypatch):
    def kill(stage, *_):
        if stage.startswith("Distilling"):
            raise Killed

    with pytest.raises(Killed):
        mlxq.quantize(source, {"*": 2}, tmp_path / "out", method="auto", progress=kill, **FEW)
    too_large(monkeypatch)
    monkeypatch.setattr("mlxq.methods.calibrated._results", lambda *_: pytest.fail("calibrated again"))
    report = mlxq.quantize(source, {"*": 2}, tmp_path / "out", method="auto", max_memory="2GB", **FEW)
    assert report["method"] == "calibrated"


def test_a_plan_counts_the_training_and_reads_no_weights(source, monkeypatch):
    monkeypatch.setattr("mlxq.source.checkpoint.Source.read", lambda *_: pytest.fail("read weights"))
    trained, plain = (mlxq.plan(source, target_bits=3, method=m).estimate for m in (None, "calibrated"))
    assert trained.disk > plain.disk


def test_an_export_of_a_searched_recipe_is_calibrated(tmp_path):
    source = make_model(tmp_path / "source", num_hidden_layers=1)
    for method in ("auto", "calibrated"):
        mlxq.export(source, tmp_path / method, format="gptq", recipe={"*": 2, "$method": method}, **FEW)
    assert weights(tmp_path / "auto") == weights(tmp_path / "calibrated")
