"""`eval` against the same figures worked out in the plainest way."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from models import make_model

import mlxq

TEXT = "".join(f"Line {i} of a text that is long enough for three windows.\n" for i in range(28))


def log_probabilities(folder, windows):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    logits = model(windows)
    return np.array(logits - mx.logsumexp(logits, -1, keepdims=True))


def test_the_figures_of_a_folder_from_mlx_lm(tmp_path):
    source, folder = make_model(tmp_path / "source", "mixtral"), tmp_path / "theirs"
    mlx_lm.convert(str(source), str(folder), quantize=True, q_bits=3)
    (tmp_path / "text.txt").write_text(TEXT)
    result, same = mlxq.evaluate([folder, source], source, text=tmp_path / "text.txt", windows=2)
    ids = mx.array(mlx_lm.load(str(source))[1].encode(TEXT)[:1536]).reshape(3, 512)[::2]
    p, q = log_probabilities(source, ids), log_probabilities(folder, ids)
    kl = (np.exp(p) * (p - q)).sum(-1)
    surprise = -np.take_along_axis(q[:, :-1], np.array(ids)[:, 1:, None], -1).mean()
    expected = [kl.mean(), np.quantile(kl, 0.99), (p.argmax(-1) == q.argmax(-1)).mean(), np.exp(surprise)]
    assert [result[key] for key in ("kl", "kl_p99", "top1", "perplexity")] == pytest.approx(
        expected, rel=5e-3
    )
    assert result["kl_stderr"] == pytest.approx(abs(kl[0].mean() - kl[1].mean()) / 2, abs=1e-3)
    assert 0.5 < result["router_agreement"] < 1 and result["tokens"] == 1024
    assert (same["kl"], same["top1"], same["router_agreement"], same["bits_per_weight"]) == (0, 1, 1, 16)


def test_saved_figures_reach_the_card_and_leave_the_folder_sound(tmp_path):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    mlxq.quantize(source, "4bit", out, method="rtn")
    (result,) = mlxq.evaluate(out, source, windows=1, save=True, plot=tmp_path / "plot.png")
    assert json.loads((out / "mlxq-eval.json").read_text()) == result and result["router_agreement"] is None
    assert "KL" in (out / "README.md").read_text() and (tmp_path / "plot.png").read_bytes()[1:4] == b"PNG"
    assert mlxq.verify(out).findings == []


def test_an_export_is_scored(tmp_path):
    source = make_model(tmp_path / "source")
    mlxq.export(source, tmp_path / "int8", format="int8")
    (result,) = mlxq.evaluate(tmp_path / "int8", source, windows=1)
    assert 0 < result["kl"] < 0.01 and 8 < result["bits_per_weight"] < 9.5


def test_the_source_is_never_guessed(tmp_path):
    mlxq.quantize(make_model(tmp_path / "source"), "8bit", tmp_path / "out")
    with pytest.raises(mlxq.MlxqError, match="`source`"):
        mlxq.evaluate(tmp_path / "out")
    with pytest.raises(mlxq.MlxqError, match="was not made from"):
        mlxq.evaluate(tmp_path / "out", make_model(tmp_path / "other", "mixtral"))
