"""The block walk, the experts' statistics, and calibration text."""

import gc
import io

import mlx.core as mx
import numpy as np
import pytest
from models import ARCHITECTURES, contents, make_model, make_own_model

import mlxq
from mlxq.calibration import experts, store, walk
from mlxq.calibration.calibrate import calibrate
from mlxq.calibration.lockstep import Lockstep, Site, intercepted
from mlxq.calibration.schedule import schedule
from mlxq.checkpoint.architecture import load_tokenizer
from mlxq.checkpoint.source import Source
from mlxq.checkpoint.survey import survey
from mlxq.corpus import tokens
from mlxq.device.kernels import batch_kernels
from mlxq.grid import Grid

WINDOWS = mx.random.randint(0, 320, (4, 24), key=mx.random.key(0))


def float_model(source, weights=()):
    model = source.load()
    model.load_weights(list(weights), strict=False)
    model.set_dtype(mx.float32)
    return model


def last_hidden(model):
    seen = []
    with intercepted(walk.block_sites(model)[-1:], lambda _, call: seen.append(call.run()) or seen[-1]):
        model(WINDOWS)
    return walk.hidden(seen[0])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_walks_equal_a_plain_forward_pass(tmp_path, architecture):
    source = Source(make_model(tmp_path / "source", architecture))
    streamed, plan = source.load(), schedule(source)
    walk.widen(streamed)
    logits = walk.streamed_logits(streamed, [WINDOWS[:1], WINDOWS[1:]], plan.trace.calls, lambda: None)
    assert mx.allclose(mx.concatenate(logits), float_model(source)(WINDOWS), atol=1e-3)

    paths = [m.path for m in survey(source).modules if plan.block_of(m.path) and m.path not in plan.excluded]
    steps = calibrate(source, plan, dict.fromkeys(paths, Grid(3, 32)), {}, WINDOWS, tmp_path)
    solved = {f"{path}.weight": s.packed.decode() for step in steps for path, s in step.solved.items()}
    _, theirs, _, ours = store.load_list(store.file_of(tmp_path, "state-1"))  # openings come first
    assert len(solved) == len(paths)
    assert mx.allclose(theirs, last_hidden(float_model(source)), atol=1e-3)
    assert mx.allclose(ours, last_hidden(float_model(source, solved.items())), atol=1e-3)


def test_the_stand_in_kernels_have_the_gradients_of_the_real_ones(tmp_path):
    model = float_model(Source(make_model(tmp_path, "deepseek_v3")))
    x = mx.random.normal((2, 200, 64), key=mx.random.key(1))
    mask = mx.tri(200, dtype=mx.bool_) & ~mx.tri(200, k=-20, dtype=mx.bool_)
    slope = mx.grad(lambda x: mx.square(model.layers[1](x, mask)).sum())
    expected = slope(x)
    with batch_kernels():
        assert mx.allclose(slope(x), expected, atol=2e-3)


@pytest.mark.parametrize("chosen", [[0, 1, 2, 3, 1], [3, 0, 3], [2, 2]])
def test_experts_get_their_gradients_without_a_padded_copy_for_each(chosen):
    mx.random.seed(0)
    x, stack = mx.random.normal((len(chosen), 1, 8)), mx.random.normal((4, 8, 6))
    slopes = mx.grad(lambda x, w: mx.square(mx.gather_mm(x, w, rhs_indices=mx.array(chosen))).sum(), (0, 1))
    expected, graph = slopes(x, stack), io.StringIO()
    with batch_kernels():
        found = slopes(x, stack)
    mx.export_to_dot(graph, *found)
    assert "Matmul" in graph.getvalue() and "SliceUpdate" not in graph.getvalue()
    assert all(mx.allclose(a, b, atol=1e-4) for a, b in zip(found, expected, strict=True))


def test_router_scores_are_read_from_the_caller(tmp_path):
    moe = float_model(Source(make_model(tmp_path, "granitemoe"))).layers[0].block_sparse_moe
    x = mx.random.normal((1, 5, 64), key=mx.random.key(1))
    with Lockstep([lambda: moe(x)], [Site("moe", moe), Site("bank", moe.switch_mlp)]) as run:
        stops = iter(run)
        (caller,), (call,) = next(stops)[1], next(stops)[1]
        assert mx.allclose(experts.router_scores(caller, moe.switch_mlp, call), moe.router(x)[1], atol=1e-5)


def test_expert_statistics_keep_to_the_budget(tmp_path, monkeypatch):
    assert experts.experts_at_once(4096, 7168, 512) * 2 * 4 * 7168**2 <= experts.BUDGET_BYTES
    batches, solve = [], experts.solve_team
    monkeypatch.setattr(
        experts, "solve_team", lambda w, g, h, *a: batches.append(len(h)) or solve(w, g, h, *a)
    )
    monkeypatch.setattr(experts, "BUDGET_BYTES", 1)
    source = make_model(tmp_path / "source", "qwen3_moe")
    report = mlxq.quantize(source, {"@experts": 3}, tmp_path / "out", calibration_tokens=512)
    assert batches == [1] * 16 and all(m["output_error"] < 0.8 for m in report["modules"].values())


@pytest.mark.parametrize("method", ["calibrated", "tuned"])
def test_a_finished_block_leaves_no_arrays_behind(tmp_path, request, method):
    source, held = make_model(tmp_path / "source", "granitemoe", num_hidden_layers=4), {}
    gc.collect()
    gc.disable()  # it counts objects, not bytes, so it may not run for many blocks
    request.addfinalizer(gc.enable)

    def progress(stage, done, _):
        held[stage, done] = mx.get_active_memory()

    recipe = {"*": 4, "$method": method, "$tuning": {"iters": 1}}
    mlxq.quantize(source, recipe, tmp_path / "out", calibration_tokens=512, progress=progress)
    hidden_states = 512 * 64 * 4
    assert held["Calibrating", 4] - held["Calibrating", 2] < hidden_states
    assert method != "tuned" or held["Gradients", 12] - held["Gradients", 8] < hidden_states


def test_experts_that_see_little_or_nothing_are_reported(tmp_path, notices):
    source = make_model(
        tmp_path / "source", "qwen3_moe", num_experts=64, num_experts_per_tok=1, num_hidden_layers=1
    )
    report = mlxq.quantize(source, {"@experts": 4}, tmp_path / "out", calibration_tokens=64)
    assert "64 of 64 experts saw fewer than" in notices()
    assert all(module["error"] < 0.05 for module in report["modules"].values())


def test_a_model_that_cannot_be_walked_is_refused_and_can_be_scored(tmp_path):
    twice = lambda code: code.replace("h = layer(h, mask, own)", "h = layer(layer(h, mask, None), mask, own)")  # noqa: E731
    source = make_own_model(tmp_path / "source", twice)
    with pytest.raises(mlxq.MlxqError, match=r"2 times.*--method rtn"):
        mlxq.quantize(source, "4bit", tmp_path / "out", trust_remote_code=True)
    mlxq.quantize(source, "8bit", tmp_path / "out", trust_remote_code=True)
    assert 0 < mlxq.evaluate(tmp_path / "out", source, windows=1, trust_remote_code=True)[0]["kl"] < 0.1


def test_a_tied_head_is_calibrated_and_mla_projections_are_reported(tmp_path):
    tied = mlxq.quantize(
        make_model(tmp_path / "a", "qwen2"), {"@embedding": 4}, tmp_path / "b", calibration_tokens=512
    )
    assert tied["modules"]["model.embed_tokens"]["output_error"] < 0.7
    mla = mlxq.quantize(
        make_model(tmp_path / "c", "deepseek_v3"), {"*": 4}, tmp_path / "d", calibration_tokens=64
    )
    assert {path.rpartition(".")[2] for path in mla["fallbacks"]} == {
        "embed_tokens",
        "embed_q",
        "unembed_out",
    }


def test_the_model_can_write_its_own_text(tmp_path):
    source = make_model(tmp_path / "source")
    reports = [
        mlxq.quantize(source, "3bit", tmp_path / name, calibration=text, calibration_tokens=128)
        for name, text in (("own", "self"), ("again", ["self"]), ("bundled", ()))
    ]
    assert contents(tmp_path / "own") == contents(tmp_path / "again")
    assert reports[0]["calibration"]["text"] == "self" and reports[0]["calibration"]["tokens"] == 128
    assert reports[0]["calibration"]["sha256"] != reports[2]["calibration"]["sha256"]


def test_a_short_file_is_used_with_a_notice_and_is_needed_to_rebuild(tmp_path, notices):
    (tmp_path / "a.txt").write_text("A short text. " * 20)
    source = make_model(tmp_path / "source")
    report = mlxq.quantize(source, "4bit", tmp_path / "out", calibration=tmp_path / "a.txt")
    assert report["calibration"]["tokens"] == 282 and "fewer than the 16,384" in notices()
    with pytest.raises(mlxq.MlxqError, match="`calibration`"):
        mlxq.quantize(source, tmp_path / "out" / "mlxq-recipe.json", tmp_path / "again")


def test_the_bundled_texts_are_long_and_share_nothing(tmp_path):
    tokenizer = load_tokenizer(make_model(tmp_path))

    def words(files):
        return " ".join(
            tokens.render(d, tokenizer) for file in files for d in tokens.read_documents(file)
        ).split()

    calibration, held_out = words(tokens.CALIBRATION_FILES), words([tokens.EVALUATION_FILE])
    runs = [
        set(map(tuple, np.lib.stride_tricks.sliding_window_view(np.array(w, object), 10)))
        for w in (calibration, held_out)
    ]
    assert len(calibration) > 25_000 and not runs[0] & runs[1]
    assert any("get_" in word or '"arguments":' in word for word in calibration)
