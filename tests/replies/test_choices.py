"""Which tokens a reply takes: the model's own settings, its stop tokens, and grammars."""

import json
from collections import Counter
from random import Random

import jsonschema
import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from models import make_model
from reciting import CHANNELS, HARMONY, make_reciter

import mlxq
from mlxq.cli import main
from mlxq.replies.sampling import Sampling

RATING = {
    "type": "object",
    "properties": {"good": {"type": "boolean"}, "stars": {"$ref": "#/$defs/stars"}},
    "$defs": {"stars": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["good", "stars"],
    "additionalProperties": False,
}
ANALYSIS = ["<|channel|>analysis<|message|>", "A greeting.", "<|end|>", "<|start|>"]
GPT_OSS = [*ANALYSIS, "assistant<|channel|>final<|message|>", "Hello there"]


@pytest.fixture
def folder(tmp_path):
    return make_model(tmp_path / "model", dtype=mx.float32)


def test_the_models_own_sampling_is_the_default(folder):
    def tokens(**settings):
        return mlxq.generate(folder, "hi", max_tokens=12, seed=1, **settings).tokens

    greedy, sampled = tokens(), tokens(temp=0.7, top_k=5, top_p=0.9)
    own = {"do_sample": True, "temperature": 0.7, "top_k": 5, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(own))
    assert tokens() == sampled != greedy == tokens(temp=0)
    (folder / "generation_config.json").write_text(json.dumps(own | {"do_sample": False}))
    assert tokens() == greedy


def test_a_greedy_reply_has_transformers_penalty_and_stop_tokens(folder):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.5}))
    prompt = "the cat sat on the mat, and then it slept"
    stop = mlxq.generate(folder, prompt, ignore_chat_template=True, max_tokens=30).tokens[-1]
    (folder / "generation_config.json").write_text(
        json.dumps({"repetition_penalty": 1.5, "eos_token_id": [stop]})
    )
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(prompt)])
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=50)
    reply = mlxq.generate(folder, prompt, ignore_chat_template=True, max_tokens=50)
    assert list(reply.tokens) == expected[0, ids.shape[1] :].tolist() and reply.finish_reason == "stop"


def test_filters_come_after_the_temperature():
    # At a temperature of 0.5 these become 25, 9, 1 and 1 of 36, of which two reach 0.9.
    sample = Sampling(temp=0.5, top_p=0.9).sampler(Random(0), [])
    counts = Counter(sample(mx.log(mx.array([[0.1, 0.5, 0.1, 0.3]]))).item() for _ in range(600))
    assert set(counts) == {1, 3} and np.isclose(counts[1] / 600, 25 / 34, atol=0.05)


@pytest.mark.parametrize("draft", [False, True])
def test_a_random_model_follows_a_schema(folder, draft):
    for seed in range(3):
        reply = mlxq.generate(
            folder, "hi", json_schema=RATING, temp=2, seed=seed, draft_model=(draft and folder) or None
        )
        jsonschema.validate(json.loads(reply.text), RATING)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("reply", "traits"),
    [
        (["<think>", "A greeting.", "</think>", "Hello there"], {}),
        (GPT_OSS, {"template": HARMONY, "marks": CHANNELS, "eos": "<|return|>"}),
    ],
    ids=["think", "harmony"],
)
def test_reasoning_is_kept_apart_and_comes_before_the_schema(tmp_path, reply, traits):
    model = make_reciter(tmp_path, reply, **traits)
    shaped = mlxq.generate(model, "hi", json_schema=RATING)
    jsonschema.validate(json.loads(shaped.text), RATING)
    assert shaped.reasoning == "A greeting."
    result = CliRunner().invoke(main, ["chat", str(model)], input="Hi\nAnd again\n")
    assert result.stdout == "Hello there\n" * 2 and result.stderr.count("A greeting.") == 2


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (json.dumps(RATING, indent=1).replace("\n", "\r\n"), "utf-16", None),
        (json.dumps(RATING), "utf-8-sig", None),
        ("{", "utf-8", "not valid JSON"),
        ('{"type": "array", "uniqueItems": true}', "utf-8", "cannot be enforced"),
        (json.dumps({"enum": list(range(30_000))}), "utf-8", "limit is 100,000"),
    ],
    ids=["utf-16", "bom", "broken", "unsupported", "large"],
)
def test_a_schema_file(folder, tmp_path, text, encoding, message):
    (file := tmp_path / "schema.json").write_bytes(text.encode(encoding))
    result = CliRunner().invoke(main, ["generate", str(folder), "-p", "hi", "--json-schema", str(file)])
    if message:
        assert result.exit_code == 1 and message in result.stderr and "Loading" not in result.stderr
    else:
        assert result.stdout == mlxq.generate(folder, "hi", json_schema=RATING).text + "\n"
