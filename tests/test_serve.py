"""`mlxq serve`, through the openai client."""

import signal
import socket
import subprocess
import sys

import mlx.core as mx
import openai
import pytest
from mixed_models import make_mixed

import mlxq

QUESTION = [{"role": "user", "content": "hi"}]
KV_CACHE = {"kv_bits": 2, "kv_group_size": 32, "quantized_kv_start": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_mixed(tmp_path_factory.mktemp("models") / "tiny", "qwen3_moe", dtype=mx.float32)


@pytest.mark.parametrize("settings", [{}, KV_CACHE], ids=["batched", "quantized-kv"])
def test_whole_and_streamed_answers(folder, settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "mlxq", "serve", folder, "--port", "0", *flags]
    expected = mlxq.generate(folder, "hi", max_tokens=10, **settings).text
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
