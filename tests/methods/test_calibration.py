"""Calibration as a job: its reports, its fallbacks and its text."""

import gc
import io

import mlx.core as mx
import numpy as np
import pytest
from models import contents, make_model, make_own_model

import mlxq
from mlxq.corpus import tokens
from mlxq.device.kernels import cpu_kernels
from mlxq.methods.protocol import Request, method_named
from mlxq.source.architecture import load_tokenizer
from mlxq.source.checkpoint import Source


def float_model(source, weights=()):
    model = source.load()
    model.load_weights(list(weights), strict=False)
    model.set_dtype(mx.float32)
    return model


@pytest.mark.parametrize(
    ("experts", "method", "characters", "expected"),
    [
        (8, "calibrated", 0, 16384),
        (16, "calibrated", 0, 32768),
        (128, "calibrated", 0, 49152),
        (128, "calibrated", 20480, 20480),
        (4, "distilled", 0, 49152),
    ],
)
def test_the_default_tokens_grow_with_experts(tmp_path, notices, experts, method, characters, expected):
    folder = make_model(tmp_path / "m", "qwen3_moe", num_experts=experts, num_hidden_layers=1)
    (text := tmp_path / "text.txt").write_text("abc " * (characters // 4))
    request = Request(Source(folder), None, method_named(method), [text] if characters else ())
    calibration = request.method(request, mlxq.plan(folder, "4bit"))
    assert calibration.text.given.size == expected and "fewer" not in notices()


def test_the_stand_in_kernels_have_the_gradients_of_the_real_ones(tmp_path, stand_ins):
    model = float_model(Source(make_model(tmp_path, "deepseek_v3")))
    x = mx.random.normal((2, 200, 64), key=mx.random.key(1))
    mask = mx.tri(200, dtype=mx.bool_) & ~mx.tri(200, k=-20, dtype=mx.bool_)
    slope = mx.grad(lambda x: mx.square(model.layers[1](x, mask)).sum())
    expected = slope(x)
    with cpu_kernels():
        assert mx.allclose(slope(x), expected, atol=2e-3)


@pytest.mark.parametrize("chosen", [[0, 1, 2, 3, 1], [3, 0, 3], [2, 2]])
def test_experts_get_their_gradients_without_a_padded_copy_for_each(chosen, stand_ins):
    mx.random.seed(0)
    x, stack = mx.random.normal((len(chosen), 1, 8)), mx.random.normal((4, 8, 6))
    slopes = mx.grad(lambda x, w: mx.square(mx.gather_mm(x, w, rhs_indices=mx.array(chosen))).sum(), (0, 1))
    expected, graph = slopes(x, stack), io.StringIO()
    with cpu_kernels():
        found = slopes(x, stack)
    mx.export_to_dot(graph, *found)
    assert "Matmul" in graph.getvalue() and "SliceUpdate" not in graph.getvalue()
    assert all(mx.allclose(a, b, atol=1e-4) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("method", ["calibrated", "tuned"])
def test_a_finished_block_leaves_no_arrays_behind(tmp_path, request, method):
    source, held = make_model(tmp_path / "source", "granitemoe", num_hidden_layers=4), {}
    gc.collect()
    gc.disable()  # it counts objects, not bytes, so it may not run for many blocks
    request.addfinalizer(gc.enable)

    def progress(stage, done, _):
        mx.synchronize()
        held[stage, done] = mx.get_active_memory()

    recipe = {"*": 4, "$method": method}
    mlxq.quantize(source, recipe, tmp_path / "out", calibration_tokens=512, progress=progress)
    hidden_states = 512 * 64 * 4
    assert held["Calibrating", 3] - held["Calibrating", 2] < hidden_states
    assert method != "tuned" or held["Gradients", 12] - held["Gradients", 8] < hidden_states


def test_experts_that_see_little_or_nothing_are_reported(tmp_path, notices):
    source = make_model(
        tmp_path / "source", "qwen3_moe", num_experts=64, num_experts_per_tok=1, num_hidden_layers=1
    )
    report = mlxq.quantize(source, {"@experts": 4}, tmp_path / "out", calibration_tokens=64)
    assert "64 of 64 experts saw fewer than" in notices()
    assert all(module["error"] < 0.05 for module in report["modules"].values())


def test_blocks_that_run_twice_are_rounded_plainly_with_a_notice_and_can_be_scored(tmp_path, notices):
    twice = lambda code: code.replace("h = layer(h, mask, own)", "h = layer(layer(h, mask, None), mask, own)")  # noqa: E731
    source = make_own_model(tmp_path / "source", twice)
    report = mlxq.quantize(source, "4bit", tmp_path / "4bit", trust_remote_code=True, calibration_tokens=64)
    assert "not called once" in notices() and any(".layers.0." in path for path in report["fallbacks"])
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


@pytest.mark.parametrize("target", [{}, {"target_bits": 5}])
def test_a_rebuild_on_other_text_says_so(tmp_path, notices, target):
    source, text = make_model(tmp_path / "source"), tmp_path / "a.txt"
    text.write_text("The first text. " * 20)
    first = mlxq.quantize(source, "4bit", tmp_path / "first", calibration=text, calibration_tokens=128)
    recipe = {"@attention": 4, "$calibration": first["calibration"]}
    same = mlxq.quantize(source, recipe, tmp_path / "same", calibration=text, **target)
    assert same["calibration"] == first["calibration"] and "$calibration records" not in notices()
    text.write_text("Another text. " * 20)
    mlxq.quantize(source, recipe, tmp_path / "other", calibration=text, **target)
    assert "$calibration records" in notices()


def test_a_refused_chat_and_unread_router_scores_are_in_the_report(tmp_path, notices):
    source = make_own_model(tmp_path / "source", lambda code: code.replace("mx.softmax(", "0 * mx.softmax("))
    (source / "chat_template.jinja").write_text("{{ raise_exception('No chats') }}")
    report = mlxq.quantize(source, "4bit", tmp_path / "out", trust_remote_code=True, calibration_tokens=64)
    for words in ("how a chat begins", "scores could not be read"):
        assert words in notices() and any(words in note for note in report["notes"])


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
