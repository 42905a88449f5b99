"""Where mlx-lm ignores a setting, mlxq applies it. The right logits are transformers'."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from reference_models import TOKENS, WINDOW, YARN, save_reference

import mlxq
from mlxq.source.opening import open_model

pytest.importorskip("torch")

LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 16,
        "long_factor": [float(2 + i) for i in range(16)],
    },
    "max_position_embeddings": 256,
}
CASES = {
    "YaRN": ("qwen3_moe", "YaRN", {}),
    "YaRN on part of a head": ("glm", "YaRN", {}),
    "YaRN in place of LongRoPE": ("minicpm3", "YaRN", {}),
    "truncate": ("gpt_oss", "as saved", {"rope_parameters": YARN | {"rope_theta": 1e4, "truncate": False}}),
    "short_factor": ("phi3", "as saved", LONG_ROPE | {"original_max_position_embeddings": 64}),
    "a window in every layer": ("mistral", "as saved", {}),
    "a window in every other layer": ("gemma2", "as saved", {}),
    "the router's bias": ("ernie4_5_moe", "as saved", {}),
    "norm_topk_prob": ("qwen2_moe", "as saved", {"norm_topk_prob": True}),
    "the experts' weights": ("jamba", "as saved", {}),
}


def error(logits, truth):
    return np.median(np.linalg.norm(np.array(logits)[0] - truth, axis=-1) / np.linalg.norm(truth, axis=-1))


def in_steps(model, *cuts):
    cache = make_prompt_cache(model)
    return mx.concatenate([model(part, cache=cache) for part in mx.split(mx.array(TOKENS), cuts, 1)], 1)


@pytest.mark.parametrize("case", CASES)
def test_the_source_and_its_folder_run_as_in_transformers(tmp_path, case):
    kind, variant, settings = CASES[case]
    truth = save_reference(kind, variant, source := tmp_path / "m", **settings)
    report = mlxq.quantize(source, {"@embedding": 8}, out := tmp_path / "out", method="rtn")
    assert error(open_model(source, None, False).lazy.load()(mx.array(TOKENS)), truth) < 1e-3
    ours = error(in_steps(open_model(out, None, False).lazy.load(), 10, 20, 21, 22), truth)
    assert ours < 0.05 and error(mlx_lm.load(str(out))[0](mx.array(TOKENS)), truth) > 1.5 * ours
    assert report["stock_faults"] and "**Stock mlx-lm" in (out / "README.md").read_text()
    assert mlxq.verify(out, source).findings == []


def test_long_rope_reads_a_text_again_when_it_outgrows_the_original_context(tmp_path):
    truth = save_reference(
        "phi3", "as saved", tmp_path / "m", **LONG_ROPE, original_max_position_embeddings=WINDOW
    )
    logits = in_steps(open_model(tmp_path / "m", None, False).lazy.load(), 10, WINDOW, WINDOW + 1, 30)
    assert error(logits[:, WINDOW:], truth[WINDOW:]) < 1e-3


def test_a_setting_that_cannot_be_applied_is_refused(tmp_path):
    save_reference("llama", "as saved", tmp_path / "m", hidden_act="relu")
    for job in (lambda: mlxq.plan(tmp_path / "m", "4bit"), lambda: mlxq.generate(tmp_path / "m", "hi")):
        with pytest.raises(mlxq.MlxqError, match='ignores hidden_act: "relu"'):
            job()
