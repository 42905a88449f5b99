"""`mlxq serve`, through the openai client."""

import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import openai
import pytest
from mixed_models import make_mixed
from mlx_lm.generate import BatchGenerator
from serving import client_of, serving

import mlxq

CHECK = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "check_server.py"))
ask, CHAT, TEXT = CHECK["ask"], CHECK["CHAT"], CHECK["TEXT"]
QUESTION = [{"role": "user", "content": "hi"}]
KV_CACHE = {"kv_bits": 2, "kv_group_size": 32, "quantized_kv_start": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_mixed(tmp_path_factory.mktemp("models") / "tiny", "qwen3_moe", dtype=mx.float32)


def test_whole_and_streamed_answers(folder):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in KV_CACHE.items()]
    command = [sys.executable, "-m", "mlxq", "serve", folder, "--port", "0", *flags]
    expected = mlxq.generate(folder, "hi", max_tokens=10, **KV_CACHE).text
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=60)
            assert [model.id for model in client.models.list()] == ["tiny"]
            request = {"model": "any name at all", "messages": QUESTION, "max_tokens": 10}
            whole = client.chat.completions.create(**request)
            assert (whole.choices[0].message.content, whole.usage.completion_tokens) == (expected, 10)
            pieces = [
                c.choices[0].delta.content for c in client.chat.completions.create(**request, stream=True)
            ]
            assert "".join(filter(None, pieces)) == expected and len(pieces) > 2
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_a_taken_port_and_a_bad_model_stop_the_server(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(mlxq.MlxqError, match="`port`"):
        mlxq.serve(folder, port=taken.getsockname()[1])
    with pytest.raises(mlxq.MlxqError, match=r"config\.json"):
        mlxq.serve(tmp_path, port=0)


def test_many_clients_get_what_they_get_alone_among_malformed_requests(folder):
    with serving(folder) as url:
        assert [r for r in CHECK["MALFORMED"] if not 400 <= ask(url, r)[0] < 500] == []
        assert CHECK["faults"](url, clients=16, count=80, distinct=14) == []
        expected = mlxq.generate(folder, "hi", max_tokens=10).text
        assert ask(url, (CHAT, {"messages": QUESTION, "max_tokens": 10})) == (200, expected)


def test_limits_and_odd_but_valid_requests(folder):
    with serving(folder, context=20, max_tokens=-1) as url:
        reply = mlxq.generate(folder, "hi", ignore_chat_template=True, max_tokens=18).text
        assert ask(url, (TEXT, {"prompt": ["hi"], "temperature": None})) == (200, reply)
        # The second prompt is, token for token, what the first leaves in the prompt cache.
        forced = {"logit_bias": {"64": float("inf")}, "max_tokens": 2}
        assert [ask(url, (TEXT, forced | {"prompt": p})) for p in ("x", "xaa")] == [(200, "aa")] * 2
        for prompt, status, message in (
            ("", 400, "empty"),
            ("a" * 20, 400, "20 tokens"),
            ("a" * 2**23, 413, "limit"),
        ):
            answer = ask(url, (TEXT, {"prompt": prompt}))
            assert answer[0] == status and message in answer[1]


def test_the_server_goes_on_after_generation_fails(folder):
    request = {"prompt": "hi", "max_tokens": 3}
    with serving(folder) as url:
        before = ask(url, (TEXT, request))
        with patch.object(BatchGenerator, "next", side_effect=RuntimeError("out of memory")):
            assert ask(url, (TEXT, request)) == (500, "Generation failed: out of memory")
            assert ask(url, (TEXT, request | {"stream": True})) == (200, "Generation failed: out of memory")
        assert ask(url, (TEXT, request)) == before and before[0] == 200


def test_a_draft_model_changes_no_reply_of_a_conversation(folder, tmp_path):
    draft, prompt = make_mixed(tmp_path, dtype=mx.float32), "hi"
    with serving(folder, draft_model=draft, max_tokens=6) as url:
        for _ in range(3):
            expected = mlxq.generate(folder, prompt, ignore_chat_template=True, max_tokens=6).text
            assert ask(url, (TEXT, {"prompt": prompt, "draft_model": str(draft)})) == (200, expected)
            prompt += expected + "?"


def test_a_cache_that_cannot_be_cut_back_is_saved_where_prompts_part(tmp_path):
    model, system = make_mixed(tmp_path, "qwen3_next", dtype=mx.float32), "Be brief. " * 5
    with serving(model, max_tokens=4) as url:
        for question, cached in (("one", 0), ("two", 53)):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
            reply = client_of(url).chat.completions.create(model="any", messages=messages)
            assert reply.usage.prompt_tokens_details.cached_tokens == cached
            expected = mlxq.generate(model, question, system_prompt=system, max_tokens=4)
            assert reply.choices[0].message.content == expected.text
