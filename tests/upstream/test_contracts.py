"""What mlxq assumes of other libraries' private names and formats. A failure says which one changed."""

import json
import math
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache, llama, rope_utils
from models import BASE, make_model
from transformers import PreTrainedTokenizerBase

from mlxq.upstream import blas, lm, vlm
from mlxq.upstream.graph import lazy_graph

linux = pytest.mark.skipif(sys.platform != "linux", reason="only a Linux CPU uses it")


def test_mlx_writes_its_graph_with_named_operations_and_sinks_in_order():
    a, b = mx.array([1.0, 2.0]), mx.array([3.0, 4.0])
    nodes, inputs, labels = lazy_graph([a + b, mx.exp(a)])
    operations = [inputs[node][0] for node in nodes]
    assert [labels[step] for step in operations] == ["Add", "Exp"], "mx.export_to_dot has a new format"
    assert inputs[operations[1]][0] in inputs[operations[0]], "mx.export_to_dot names arrays otherwise"


def test_mlx_lm_tags_infinity_as_transformers_does():
    encoded = json.dumps(lm.encode_floats({"limit": [0.0, math.inf]}), allow_nan=False)
    assert json.loads(encoded) == {"limit": [0.0, {"__float__": "Infinity"}]}, "_encode_tagged_floats changed"
    assert lm.decode_floats(json.loads(encoded)) == {"limit": [0, math.inf]}, "_decode_tagged_floats changed"


def test_mlx_lm_finds_the_classes_of_a_type():
    assert lm.model_classes({"model_type": "mistral"}) == (llama.Model, llama.ModelArgs), "see _get_classes"
    with pytest.raises(ValueError, match="no_such_type"):
        lm.model_classes({"model_type": "no_such_type"})


def test_mlx_lm_wraps_a_tokenizer_with_the_given_stops(tmp_path):
    tokenizer = lm.wrapped_tokenizer(make_model(tmp_path), [7, 9], {}, False)
    assert {7, 9} <= set(tokenizer.eos_token_ids), "_load_tokenizer takes its stops otherwise"
    assert isinstance(lm.inner_tokenizer(tokenizer), PreTrainedTokenizerBase), "TokenizerWrapper has changed"


def test_yarn_rope_turns_by_its_private_periods():
    rope = rope_utils.YarnRoPE(2, scaling_factor=1.0)
    lm.set_yarn_periods(rope, mx.array([4.0]))
    turned = rope(mx.array([[[[1.0, 0.0]]]]), offset=2)
    assert np.allclose(turned.flatten(), [math.cos(0.5), math.sin(0.5)], atol=1e-5), "YaRN's _freqs changed"


@pytest.mark.parametrize("make", [cache.KVCache, lambda: cache.RotatingKVCache(4), cache.QuantizedKVCache])
def test_an_emptied_cache_is_as_a_new_one(make):
    used, new, keys = make(), make(), mx.random.normal((1, 1, 6, 64), key=mx.random.key(0))
    used.update_and_fetch(keys + 1, keys + 1)
    lm.empty_cache(used)
    for one in (keys[:, :, :1], keys[:, :, 1:2]):
        pair = (mx.array(c.update_and_fetch(one, one)[0][0]) for c in (used, new))
        assert mx.array_equal(*pair) and used.offset == new.offset, f"{type(used).__name__} has new state"


@linux
def test_mlx_imports_the_blas_routine_that_is_redirected():
    blas._redirect()
    a = np.random.default_rng(0).normal(size=(33, 65)).astype(np.float32)
    assert np.allclose(mx.array(a) @ mx.array(a).T, a @ a.T, atol=1e-4), "OpenBLAS is called otherwise"


@linux
def test_numba_gives_the_address_of_a_kernel():
    import ctypes

    import numba

    from mlxq.upstream.jit import address_of, kernel

    def double(x):
        return 2 * x

    address = address_of(kernel(double), numba.int64(numba.int64))
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(21) == 42, "numba's C wrapper changed"


def test_the_harness_scores_through_its_private_method():
    template = pytest.importorskip("lm_eval.api.model").TemplateLM
    assert "_loglikelihood_tokens" in template.__abstractmethods__, "lm-eval asks for scores otherwise"


def test_mlx_vlm_builds_a_language_model_from_a_config():
    pytest.importorskip("mlx_vlm")
    vision = {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "hidden_size": 32}
    vision |= {"intermediate_size": 32, "num_attention_heads": 1, "patch_size": 4, "image_size": 16}
    text = BASE | {"model_type": "llama"}
    model = vlm.TextModel({"model_type": "llava", "text_config": text, "vision_config": vision})
    assert model(mx.array([[1, 2]])).shape == (1, 2, BASE["vocab_size"]), "mlx-vlm builds models otherwise"
