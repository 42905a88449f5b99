"""`eval` against the same figures worked out in the plainest way."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from models import ARCHITECTURES, BASE, make_model

import mlxq
from mlxq.evaluation import predictions as outputs
from mlxq.source.checkpoint import Source
from mlxq.source.opening import LazyModel
from mlxq.walk.hooks import intercepted
from mlxq.walk.language import EmbedAndHead, block_sites

TEXT = "".join(f"Line {i} of a text that is long enough for three windows.\n" for i in range(28))
EXPERTS = {"moe_intermediate_size": 64, "n_routed_experts": 4, "num_experts_per_tok": 2}
STREAMS = {
    "deepseek_v41": EXPERTS
    | {
        "q_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "o_groups": 2,
        "o_lora_rank": 32,
        "compress_ratios": [0, 0],
    },
    "kimi_k3": dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 32)
    | {
        "attn_res_block_size": 1,
        "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 32}
        | {"short_conv_kernel_size": 4},
    },
    "gemma3n": {
        "text_config": BASE
        | dict.fromkeys(["hidden_size_per_layer_input", "laurel_rank", "sliding_window"], 32)
        | {
            "model_type": "gemma3n_text",
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": 320,
            "activation_sparsity_pattern": [0.0] * 4,
            "rope_local_base_freq": 1e4,
            "final_logit_softcapping": 30.0,
            "altup_num_inputs": 4,
            "altup_coef_clip": 120.0,
            "altup_correct_scale": True,
            "altup_active_idx": 0,
        }
    },
}
"""Models whose blocks hand on more than one vector a token, which they mix before the final norm."""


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
    saved = json.loads((out / "mlxq-eval.json").read_text())
    assert saved == result | {"plain_kl": saved["plain_kl"]} and result["router_agreement"] is None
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


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *STREAMS])
def test_chunks_groups_and_pieces_give_the_logits_of_whole_windows(tmp_path, monkeypatch, architecture):
    source = Source(make_model(tmp_path, architecture, dtype=mx.float32, **STREAMS.get(architecture, {})))
    windows = np.random.default_rng(0).integers(0, 320, (2, 40)).tolist()
    expected = (model := source.load())(mx.array(windows), cache=make_prompt_cache(model)).flatten(0, 1)
    monkeypatch.setattr(outputs, "_BATCH_TOKENS", 14)
    monkeypatch.setattr(outputs, "_PIECE_BYTES", 4 * 320 * 30)
    pieces = list(outputs.Predictor(model, None).read(LazyModel.of(source), windows, lambda _: None).logits())
    assert list(map(len, pieces)) == [30, 30, 20]
    assert mx.abs(mx.concatenate(pieces) - expected).max() < 1e-3


def test_rows_follow_from_the_last_block_s_streams_and_leave_them_alone(tmp_path):
    model, last = Source(make_model(tmp_path, "gemma3n", dtype=mx.float32, **STREAMS["gemma3n"])).load(), []
    with intercepted(block_sites(model)[-1:], lambda _, call: last.append(call.run()) or mx.array(last[0])):
        expected = model(mx.arange(10).reshape(2, 5), cache=make_prompt_cache(model)).flatten(0, 1)
    ends = EmbedAndHead(model)

    def total(states):
        return ends.logits(ends.rows(states)).square().mean()

    for _ in range(2):
        assert mx.abs(ends.logits(ends.rows(last[0])) - expected).max() < 1e-4
    step = 0.01 * mx.random.normal(last[0].shape, key=mx.random.key(0))
    slope = (total(last[0] + step) - total(last[0] - step)) / 2
    assert (mx.grad(total)(last[0]) * step).sum().item() == pytest.approx(slope.item(), rel=0.02)


@pytest.mark.parametrize("architecture", ["deepseek_v41", "kimi_k3"])
def test_gradients_through_a_head_that_reads_more_are_refused_at_once(tmp_path, architecture):
    source = make_model(tmp_path, architecture, **STREAMS[architecture])
    with pytest.raises(mlxq.MlxqError, match="head reads more"):
        EmbedAndHead(Source(source).load()).check_rows()


def test_kl_by_position_does_not_depend_on_the_memory_and_stays_in_the_card(tmp_path):
    source, out, text = (
        make_model(tmp_path / "source", "gemma3_text"),
        tmp_path / "out",
        tmp_path / "text.txt",
    )
    mlxq.quantize(source, "3bit", out, method="rtn")
    text.write_text(TEXT[:600])
    ids = mx.array(mlx_lm.load(str(source))[1].encode(TEXT[:600])).reshape(2, 300)
    p, q = log_probabilities(source, ids), log_probabilities(out, ids)
    kl = (np.exp(p) * (p - q)).sum(-1)
    for memory in (None, "3MB"):
        (result,) = mlxq.evaluate(
            out, source, text=text, windows=2, context=300, max_memory=memory, save=True
        )
        spans = [(span["start"], span["end"]) for span in result["kl_by_position"]]
        assert spans == [(0, 64), (64, 128), (128, 300)]
        expected = [kl[:, start:end].mean() for start, end in spans]
        assert [span["kl"] for span in result["kl_by_position"]] == pytest.approx(expected, rel=5e-3)
    mlxq.evaluate(out, source, windows=1, save=True)
    assert f"| 129 to 300 | {expected[-1]:.2f}"[:-1] in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"context": 2048}, "2 to 1,024"),
        ({"context": 1000, "text": "short.txt"}, "has 10 tokens, too few"),
        ({"plot": "plot.bmp"}, "format of the plot"),
        ({"limit": 5}, "`limit` is for tasks"),
        ({"max_memory": "lots"}, "lots"),
        ({"max_memory": "1MB"}, r"512 tokens at once takes 3\.\d+ MB.*`max_memory`"),
    ],
)
def test_bad_arguments_stop_before_any_model_runs(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Ten bytes.")
    source = make_model(tmp_path / "source")
    with pytest.raises(mlxq.MlxqError, match=message):
        mlxq.evaluate(source, source, progress=lambda *_: pytest.fail("A model ran."), **arguments)


def test_the_cpu_s_kernels_give_the_same_figures_a_few_weights_at_a_time(tmp_path, monkeypatch):
    source = make_model(tmp_path / "source", "qwen3_moe")
    mlxq.quantize(source, "3bit", tmp_path / "out", method="rtn")
    (expected,) = mlxq.evaluate(tmp_path / "out", source, windows=1, context=100)
    monkeypatch.delenv("MLXQ_KERNELS")
    (found,) = mlxq.evaluate(tmp_path / "out", source, windows=1, context=100)
    assert found["kl"] == pytest.approx(expected["kl"], rel=1e-3)
