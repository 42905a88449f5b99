import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm import load
from models import contents, make_model, ternary
from ports import two_free_ports

import mlxq
from mlxq.corpus.selfwritten import BLANK
from mlxq.device.kernels import cpu_kernels
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.layout import Layout, ModuleInfo
from mlxq.methods.calibrated import Calibrated
from mlxq.methods.distilled import costs, optimizer, trainer
from mlxq.methods.distilled import method as distillation
from mlxq.methods.distilled import sampling as writing
from mlxq.methods.distilled import session as stages
from mlxq.methods.distilled.student import Student
from mlxq.methods.distilled.text import lay_out
from mlxq.methods.protocol import Request
from mlxq.output.results import Result, Solved
from mlxq.output.shards import ShardWriter
from mlxq.packing import take_packed
from mlxq.recipe import make_plan, read_recipe
from mlxq.source.checkpoint import Source
from mlxq.walk.budget import Budget

RECIPE = {"*": {"bits": 2, "group_size": 32}, "@embedding": {"bits": 4, "group_size": 32}}
WINDOW = 32


class Killed(BaseException):
    pass


@pytest.fixture(scope="module", autouse=True)
def short_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distillation, "STEP_TOKENS", 256)
        patch.setattr(costs, "STEP_TOKENS", 256)
        patch.setattr(trainer, "CHECKS", 4)
        yield


def small(folder, architecture="qwen2", **settings):
    return make_model(folder, architecture, max_position_embeddings=WINDOW, **settings)


def distil(model, output, recipe=RECIPE, **options):
    options = {"method": "distilled", "calibration_tokens": 256, "distil_tokens": 2048} | options
    return mlxq.quantize(model, recipe, output, **options)


def copied_from(start):
    """In place of calibration, which takes most of a test's time, and gives other bytes on several ranks."""

    def run(self, done, *_):
        tensors, report = weights(start), json.loads((start / "mlxq-report.json").read_text())
        yield Result(
            {
                path: Solved(take_packed(tensors, path, done.grids[path]), module["solver"], module["error"])
                for path, module in report["modules"].items()
                if path in self.modules and f"{path}.weight" not in done
            }
        )

    return run


@pytest.fixture
def same_start(made, monkeypatch):
    monkeypatch.setattr(Calibrated, "run", copied_from(made[0] / "start"))


def weights(folder):
    return mx.load(str(folder / "model.safetensors"))


def changed(a, b):
    a, b = weights(a), weights(b)
    return {name for name in a.keys() & b.keys() if not mx.array_equal(a[name], b[name])}


def log_probabilities(folder, tokens):
    model, _ = load(str(folder))
    model.set_dtype(mx.float32)
    logits = np.array(model(mx.array(tokens)), np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def kl(source, folder, tokens):
    p, q = log_probabilities(source, tokens), log_probabilities(folder, tokens)
    return (np.exp(p) * (p - q)).sum(-1).mean()


@pytest.fixture(scope="module")
def made(tmp_path_factory, short_steps):
    """A source, its tuned start, its distilled folder, and the text of that run."""
    root, texts, real = tmp_path_factory.mktemp("distilled"), [], trainer.Trainer.train
    distil(small(root / "source"), root / "start", method="tuned", distil_tokens=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "train", lambda self, bar: texts.append(self.text) or real(self, bar))
        report = distil(root / "source", root / "out")
    return root, report, texts[0]


def test_the_report_has_the_true_kl_of_the_start_and_of_the_result(made):
    root, report, text = made
    record, held_out = report["distillation"], text.windows[: text.held_out]
    assert record["kl_before"] == pytest.approx(kl(root / "source", root / "start", held_out), rel=1e-3)
    assert record["kl_after"] == pytest.approx(kl(root / "source", root / "out", held_out), rel=1e-3)
    assert record["kl_after"] < 0.98 * record["kl_before"]
    assert (record["tokens"], record["steps"], record["held_out_tokens"]) == (2048, 8, held_out.size)
    assert not {tuple(window) for window in held_out} & {tuple(w) for w in text.windows[text.held_out :]}
    card = (root / "out/README.md").read_text()
    assert f"from {record['kl_before']:.4f} to {record['kl_after']:.4f}" in card and "2,048 tokens" in card
    assert mlxq.verify(root / "out", source=root / "source").findings == []


def test_the_resolved_recipe_rebuilds_the_weights(made, same_start, tmp_path):
    root, *_ = made
    mlxq.quantize(root / "source", root / "out/mlxq-recipe.json", tmp_path / "again")
    assert not changed(root / "out", tmp_path / "again")


@pytest.mark.parametrize(
    "architecture, kernels", [("qwen2", ""), ("mixtral", ""), ("qwen3_next", ""), ("granitemoe", "stock")]
)
def test_gradients_block_by_block_are_those_of_the_whole_model(tmp_path, monkeypatch, architecture, kernels):
    monkeypatch.setenv("MLXQ_KERNELS", kernels)
    source = Source(small(tmp_path, architecture, dtype=mx.float32), None, False)
    model, tokens = source.load().train(), mx.random.randint(0, 256, (2, 20), key=mx.random.key(0))
    tensors = dict(tree_flatten(model.parameters()))
    grids = {name[:-7]: Grid(3, 32) for name in tensors if re.search(r"(_proj|embed_tokens)\.weight", name)}
    floats = dict(tensors)
    for path, grid in grids.items():
        packed = mx.quantize(tensors[f"{path}.weight"], **grid.entry())
        tensors |= zip((f"{path}.{part}" for part in ("weight", "scales", "biases")), packed, strict=True)
        floats[f"{path}.weight"] = mx.dequantize(*packed, **grid.entry())
    p = mx.softmax(model(tokens), -1).flatten(0, 1)

    def loss(weights):
        q = mx.softmax(model.update(tree_unflatten(list(weights.items())))(tokens), -1).flatten(0, 1)
        return (p * mx.log(p / q)).sum()

    total, expected = mx.value_and_grad(loss)(floats)
    student, found = Student(source.load(shapes_only=True), tensors, grids), {}
    targets = ((at, p[at], mx.log(p[at])) for at in (slice(0, 25), slice(25, 40)))
    with cpu_kernels():
        ours = student.backpropagate(tokens, targets, floats, lambda _, gradients: found.update(gradients))
    assert ours == pytest.approx(float(total), rel=1e-3)
    for name, gradient in expected.items():
        assert mx.abs(found[name] - gradient).max() <= 1e-3 * mx.abs(gradient).max() + 1e-6, name


@pytest.mark.parametrize("routers", [False, True])
def test_what_is_kept_or_lossless_stays_as_it_is(tmp_path, stand_ins, routers):
    def edit(tensors):
        ternary(attention := {name: array for name, array in tensors.items() if "q_proj" in name})
        tensors |= attention

    source = small(tmp_path / "source", "mixtral", edit=edit, num_hidden_layers=1)
    recipe = RECIPE | {"*.q_proj": {"bits": 2, "lossless": True}, "*.o_proj": 16, "*.k_proj": 8}
    distil(source, tmp_path / "start", recipe, method="calibrated", distil_tokens=None)
    report = distil(source, tmp_path / "out", recipe, train_routers=routers, distil_tokens=1024)
    moved = changed(tmp_path / "start", tmp_path / "out")
    kinds = {"v_proj", "gate_proj", "up_proj", "down_proj", "lm_head"} | ({"gate"} if routers else set())
    assert {name.split(".")[-2] for name in moved if "norm" not in name} == kinds
    assert {name for name in moved if name.endswith(".weight")} <= set(report["distillation"]["tensors"])
    assert json.loads((tmp_path / "out/mlxq-recipe.json").read_text())["$distillation"]["routers"] == routers
    assert mlxq.verify(tmp_path / "out", source=source).findings == []


def test_a_run_that_is_killed_at_every_stage_gives_the_same_folder(made, tmp_path, monkeypatch):
    root, *_ = made
    seen, real = [], ShardWriter.write

    def run(stage="", at=0):
        def progress(name, done, total):
            seen.append((name.partition(",")[0], done))
            if seen[-1][0] == stage and done >= at:
                raise Killed

        seen.clear()
        distil(root / "source", tmp_path / "out", progress=progress)

    def write_and_die(self, name, array):
        real(self, name, array)
        raise Killed

    for stage, at in [("Labelling", 1), ("Distilling", 5)]:
        with pytest.raises(Killed):
            run(stage, at)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(ShardWriter, "write", write_and_die)
        run()
    assert seen == [("Distilling", step) for step in range(4, 9)]
    run()
    assert not {"Calibrating", "Distilling"} & {stage for stage, _ in seen}
    assert contents(tmp_path / "out") == contents(root / "out")


@pytest.mark.parametrize("rate", [30.0, float("nan")])
def test_a_run_that_diverges_keeps_its_start_and_says_so(
    made, same_start, tmp_path, monkeypatch, notices, rate
):
    root, *_ = made
    monkeypatch.setitem(optimizer.RATES, "scales", rate)
    record = distil(root / "source", tmp_path / "out")["distillation"]
    assert not changed(root / "start", tmp_path / "out")
    assert record["diverged"] and record["kl_after"] == record["kl_before"] and not record["tensors"]
    assert "diverged" in notices()


def test_a_late_fault_keeps_the_best_state(made, same_start, tmp_path, monkeypatch):
    root, _, text = made
    monkeypatch.setattr(trainer, "rate_share", lambda step, steps: 1.0 if step < 4 else float("nan"))
    record = distil(root / "source", tmp_path / "out")["distillation"]
    assert record["diverged"] and record["best_tokens"] == 1024
    after = kl(root / "source", tmp_path / "out", text.windows[: text.held_out])
    assert record["kl_before"] > record["kl_after"] == pytest.approx(after, rel=1e-3)


def test_a_model_too_large_to_hold_is_refused_first_and_told_what_it_needs(tmp_path):
    source, seen = small(tmp_path / "source", hidden_size=256, intermediate_size=512), []
    least = mlxq.plan(source, RECIPE, method="rtn").estimate.least_memory
    with pytest.raises(MlxqError, match=r"needs at least.*holds the whole quantized model"):
        distil(source, tmp_path / "out", max_memory=least, progress=lambda *stage: seen.append(stage))
    assert not seen


def test_training_takes_the_memory_that_was_estimated(tmp_path, stand_ins):
    source, peaks = (
        small(tmp_path / "source", hidden_size=256, intermediate_size=512, num_hidden_layers=1),
        [],
    )

    def progress(stage, *_):
        if stage.startswith("Distilling"):
            peaks.append(mx.get_peak_memory())
        mx.reset_peak_memory()

    before, budget = mx.get_active_memory(), Budget.default()
    distil(source, tmp_path / "out", distil_tokens=512, progress=progress)
    model = costs.TrainingCostModel(mlxq.plan(source, RECIPE), {"max_position_embeddings": WINDOW}, 512)
    stated = model.training_cost(budget).memory
    assert 0.4 * stated < max(peaks) - before <= stated


def test_two_ranks_train_as_one_does(made):
    root, report, _ = made
    launch = shutil.which("mlx.launch", path=Path(sys.executable).parent) or "mlx.launch"
    flags = f"--backend ring --hosts 127.0.0.1 -n 2 --starting-port {two_free_ports()} --".split()
    idle, writer = os.pipe()  # mlx.launch spins on an input that has ended
    with open(idle) as stdin, open(writer, "w"):
        command = [launch, *flags, sys.executable, __file__]
        helpers = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        done = subprocess.run(command, cwd=root, env=helpers, stdin=stdin, capture_output=True, timeout=600)
    assert (root / "shared").exists(), done.stderr
    shared, alone = json.loads((root / "shared/mlxq-report.json").read_text()), report["distillation"]
    assert np.allclose(shared["distillation"]["checks"], alone["checks"], rtol=0.01)


def test_the_model_writes_what_the_text_lacks_however_it_is_batched(made, same_start, tmp_path, monkeypatch):
    root, texts, real = made[0], [], stages.label
    (tmp_path / "own.txt").write_text("".join(f"Line {i} of my own text.\n" for i in range(24)))
    monkeypatch.setattr(stages, "label", lambda *a: texts.append(a[1]) or real(*a))
    options = {"calibration": tmp_path / "own.txt", "distil_tokens": 1024}
    record = distil(root / "source", tmp_path / "out", **options)["distillation"]
    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr(writing, "sampling_sizes", lambda *_: (3, 0))
    distil(root / "source", tmp_path / "out", **options)
    assert 400 < record["written_tokens"] < 1024 and record["kl_after"] < record["kl_before"]
    assert texts[0].min() >= 0 and len(np.unique(texts[0])) > 200
    assert (texts[0] == texts[1]).mean() > 0.95


def test_checks_never_use_the_text_that_calibration_fitted(made):
    _, tokenizer = load(str(made[0] / "source"))
    ids = [n % 256 for n in range(0, 7 * 250, 7)]
    text = lay_out(ids, 200, tokenizer, 16, (2, 20))
    assert (text.held_out, text.steps) == (4, 16)
    assert text.windows[:2].tolist() == [ids[230:], ids[210:230]]
    assert (text.windows[2:4, -1] == BLANK).all()
    assert (text.windows[4:, -1] != BLANK).sum() == 10


@pytest.mark.parametrize("edit, recipe", [(None, {"*": 8}), (ternary, {"*_proj": 2, "*": 16})])
def test_a_model_that_loses_nothing_is_not_trained(tmp_path, notices, edit, recipe):
    report = distil(small(tmp_path / "source", edit=edit), tmp_path / "out", recipe)
    assert "distillation" not in report and "nothing to distil" in notices()


@pytest.mark.parametrize(
    ("cpu", "rows", "recorded", "asked", "expected"),
    [
        (True, 10**5, None, None, 131072),
        (True, 10**6, None, None, 49152),
        (False, 10**6, None, None, 131072),
        (True, 10**6, 200_000, None, 200_000),
        (True, 10**6, 200_000, 300_000, 300_000),
    ],
)
def test_a_cpu_gives_a_large_model_fewer_default_tokens(monkeypatch, cpu, rows, recorded, asked, expected):
    monkeypatch.setattr(distillation, "on_cpu", lambda: cpu)
    recipe = read_recipe({"*": 2, "$distillation": {"tokens": recorded}}) if recorded else None
    request = Request(None, recipe, distillation.Distilled, distil_tokens=asked)
    plan = make_plan(read_recipe({"*": 2}), Layout((ModuleInfo("w", (rows, 1024)),)))
    assert distillation.Distilled(request, plan).training_tokens == expected


def test_a_count_of_tokens_must_be_positive(made, tmp_path):
    with pytest.raises(MlxqError, match="positive"):
        distil(made[0] / "source", tmp_path / "out", distil_tokens=0)


if __name__ == "__main__":  # a rank of test_two_ranks_train_as_one_does
    distillation.STEP_TOKENS, trainer.CHECKS, Calibrated.run = 256, 4, copied_from(Path("start"))
    distil("source", "shared")
