"""`generate` and `chat`."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import mlx.core as mx
import mlx_lm
import pytest
from click.testing import CliRunner
from mixed_models import make_mixed

import mlxq
from mlxq.cli import main, run
from mlxq.device.kernels import generating


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_mixed(tmp_path_factory.mktemp("model"), dtype=mx.float32)


def stock(folder, prompt, count=12, **options):
    """mlx-lm's greedy tokens after a raw prompt."""
    steps = mlx_lm.stream_generate(*mlx_lm.load(str(folder)), prompt, max_tokens=count, **options)
    with generating():
        return tuple(step.token for step in steps)


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin)


def test_streams_mlx_lm_s_tokens_through_the_chat_template(folder):
    pieces = []
    reply = mlxq.generate(folder, "hi", system_prompt="be brief", max_tokens=12, on_text=pieces.append)
    assert reply.tokens == stock(folder, "<|system|>be brief<|end|><|user|>hi<|end|><|assistant|>")
    assert "".join(pieces) == reply.text and len(pieces) > 1
    assert (reply.prompt_tokens, reply.finish_reason) == (15, "length")
    assert mlxq.generate(folder, "hi", ignore_chat_template=True, max_tokens=12).tokens == stock(folder, "hi")


def test_stop_tokens_survive_a_byte_order_mark(folder, tmp_path):
    tokens = mlxq.generate(folder, "hi", max_tokens=4).tokens
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[0]]}), "utf-8-sig")
    reply = mlxq.generate(copy, "hi")
    assert (reply.text, reply.finish_reason) == ("", "stop")


def test_sampling_follows_the_seed_and_the_filters(folder):
    def tokens(**settings):
        return mlxq.generate(folder, "hi", max_tokens=12, **settings).tokens

    assert tokens(temp=1, seed=1) == tokens(temp=1, seed=1, top_k=10**6) != tokens(temp=1, seed=2)
    assert tokens() == tokens(temp=1, top_k=1) == tokens(temp=1, top_p=0.001) == tokens(temp=1, min_p=1)


def test_quantized_kv_cache(folder):
    options = {"kv_bits": 2, "kv_group_size": 32, "quantized_kv_start": 0}
    tokens = mlxq.generate(folder, "hello there", ignore_chat_template=True, max_tokens=12, **options).tokens
    assert tokens == stock(folder, "hello there", **options) != stock(folder, "hello there")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kv-bits", 4], "cannot quantize the KV cache"),
        (["--kv-bits", 7], "--kv-bits cannot be 7"),
        (["--kv-bits", 4, "--max-kv-size", 64], "Give --kv-bits or --max-kv-size"),
        (["--max-tokens", 0], "--max-tokens cannot be 0"),
        (["--temp", "nan"], "--temp cannot be nan"),
        (["--chat-template-config", "[]"], "give a JSON object"),
        (["--prompt", "", "--ignore-chat-template"], "The prompt is empty"),
        (["--prompt", "caf\udce9"], "not UTF-8 at character 4"),
    ],
)
def test_bad_options_get_one_message(folder, arguments, message):
    result = invoke("generate", folder, *arguments)
    assert isinstance(result.exception, SystemExit) and message in result.stderr and not result.stdout


def test_missing_and_truncated_models(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Run `mlxq quantize` first" in invoke("generate").stderr
    os.truncate(shutil.copytree(folder, tmp_path / "mlx_model") / "model.safetensors", 20_000)
    assert "model.safetensors" in invoke("generate").stderr


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [(["-p", "héllo"], None), (["-p", "-"], "héllo\n"), ([], "héllo\r\n".encode("utf-16"))],
)
def test_text_goes_to_stdout_and_figures_to_stderr(folder, arguments, stdin):
    result = invoke("generate", "--model", folder, "-m", 6, *arguments, stdin=stdin)
    assert result.stdout == mlxq.generate(folder, "héllo", max_tokens=6).text + "\n"
    assert "Prompt: 9 tokens" in result.stderr and "Peak memory" in result.stderr


def test_needs_no_compiler_and_does_not_wait_for_an_idle_pipe(folder, tmp_path):
    command = [sys.executable, "-m", "mlxq", "generate", folder, "-m", "6"]
    idle, writer = os.pipe()
    environment = os.environ | {"PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    result = subprocess.run(command, stdin=idle, env=environment, capture_output=True, timeout=120)
    os.close(idle)
    os.close(writer)
    assert result.stdout.decode() == mlxq.generate(folder, "Why is the sky blue?", max_tokens=6).text + "\n"


@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("flags", [[], ["--trust-remote-code"]])
def test_pytorch_is_imported_only_where_it_may_be_needed(folder, flags):
    code = "import sys, mlxq.cli; mlxq.cli.main(standalone_mode=False); print('torch' in sys.modules)"
    command = [sys.executable, "-c", code, "plan", folder, "--bits", "4", *flags]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith(f"\n{bool(flags)}\n")


def transcript(conversation):
    """The prompt of the last reply."""
    turns = (f"<|{message['role']}|>{message['content']}<|end|>" for message in conversation.messages[:-1])
    return "".join(turns) + "<|assistant|>"


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_next"])
def test_chat_with_a_cache_equals_reading_the_whole_history(tmp_path, architecture):
    conversation = mlxq.chat(make_mixed(tmp_path, architecture, dtype=mx.float32), max_tokens=5)
    for message in ("one", "two", "three"):
        reply = conversation.say(message)
        assert reply.tokens == stock(tmp_path, transcript(conversation), 5)
    assert len(conversation.messages) == 6


def test_chat_reads_only_what_is_new(folder):
    conversation = mlxq.chat(folder, system_prompt="s" * 100, max_tokens=3)
    first = conversation.say("one")
    assert first.prompt_tokens == 108
    assert conversation.say("two").prompt_tokens < 20
    conversation.reset()
    again = conversation.say("one")
    assert (again.prompt_tokens, again.tokens, len(conversation.messages)) == (1, first.tokens, 3)


def interrupt(text):
    raise KeyboardInterrupt


def test_an_interrupted_reply_stays_in_the_history(folder):
    conversation = mlxq.chat(folder, max_tokens=8)
    with pytest.raises(KeyboardInterrupt):
        conversation.say("one", on_text=interrupt)
    assert [message["role"] for message in conversation.messages] == ["user", "assistant"]
    assert conversation.say("two").tokens == stock(folder, transcript(conversation), 8)


def test_chat_command(folder, monkeypatch):
    answer = mlxq.generate(folder, "one", max_tokens=4).text + "\n"
    result = invoke("chat", folder, "-m", 4, stdin="one\n\n/reset\none\n/exit\nnever\n")
    assert (result.exit_code, result.stdout_bytes.decode()) == (0, answer * 2)
    monkeypatch.setattr(run, "_write", interrupt)
    result = invoke("chat", folder, stdin="one\ntwo\n")
    assert (result.exit_code, result.stderr.count("Stopped.")) == (0, 2)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_a_draft_model_changes_no_token(folder, tmp_path, architecture):
    """gemma3_text's window of 8 tokens fills, after which its own cache could not give up a rejected one."""
    model = make_mixed(tmp_path, architecture, dtype=mx.float32, num_hidden_layers=4)
    conversation = mlxq.chat(model, draft_model=folder, num_draft_tokens=2, max_tokens=8)
    for message in ("one " * 10, "two"):
        reply = conversation.say(message)
        assert reply.tokens == stock(model, transcript(conversation), 8)
    assert reply.prompt_tokens < 40


def test_good_drafts_are_taken_and_a_recurrent_model_is_refused(folder, tmp_path):
    result = invoke("generate", folder, "-p", "hi", "-m", 8, "--draft-model", folder, "--num-draft-tokens", 3)
    assert result.stdout == mlxq.generate(folder, "hi", max_tokens=8).text + "\n"
    assert "8 tokens (6 drafted)" in result.stderr
    with pytest.raises(mlxq.MlxqError, match=r"recurrent.*`draft_model`"):
        mlxq.generate(make_mixed(tmp_path, "qwen3_next"), "hi", draft_model=folder)


def test_an_adapter_gives_the_tokens_of_the_merged_weights(tmp_path):
    base, adapter = make_mixed(tmp_path / "base", formats=[None], dtype=mx.float32), tmp_path / "adapter"
    a, b = mx.random.normal((64, 2), key=mx.random.key(0)), mx.random.normal((2, 64), key=mx.random.key(1))
    path, weights = "model.layers.1.self_attn.o_proj", mx.load(str(base / "model.safetensors"))
    weights[f"{path}.weight"] += 0.5 * (a @ b).T
    merged = shutil.copytree(base, tmp_path / "merged")
    mx.save_safetensors(str(merged / "model.safetensors"), weights)
    adapter.mkdir()
    lora = {"rank": 2, "scale": 0.5, "dropout": 0.5, "keys": ["self_attn.o_proj"]}
    config = json.dumps({"num_layers": 1, "lora_parameters": lora})
    (adapter / "adapter_config.json").write_text(config, "utf-8-sig")
    mx.save_safetensors(str(adapter / "adapters.safetensors"), {f"{path}.lora_a": a, f"{path}.lora_b": b})
    reply = mlxq.generate(base, "hi", adapter_path=adapter, ignore_chat_template=True, max_tokens=12)
    assert reply.tokens == stock(merged, "hi") != stock(base, "hi")
    with pytest.raises(mlxq.MlxqError, match="does not fit other"):
        mlxq.generate(make_mixed(tmp_path / "other", hidden_size=32), "hi", adapter_path=adapter)
