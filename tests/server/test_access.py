"""Who may use the server, and how much of it."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import mlx.core as mx
import openai
import pytest
from models import make_model
from serving import client_of, serving

import mlxq
from mlxq.runtime import memory
from mlxq.server import engine
from mlxq.upstream.http import ImpatientConnection

SHORT = {"prompt": "hi", "max_tokens": 2}
ENDLESS = {"prompt": "hi", "max_tokens": 10**6, "logit_bias": {"70": 100}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), dtype=mx.float32, max_position_embeddings=10**6)


@pytest.fixture
def engines(monkeypatch):
    made, reset = [], engine.Engine._reset
    monkeypatch.setattr(engine.Engine, "_reset", lambda self: (made.append(self), reset(self)))
    return made


def sent(url, body=SHORT, method="POST", route="/v1/completions", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(method, route, json.dumps(body), {k.replace("_", "-"): v for k, v in headers.items()})
    return connection


def answer(*request, **headers):
    with closing(sent(*request, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_foreign_hosts_and_origins_are_refused_unless_named(folder):
    with serving(folder, allowed_origins=["https://Chat.example/"], allowed_hosts=["box.example"]) as url:
        for headers, flag in (
            ({"Host": "other.example"}, "--allowed-hosts"),
            ({"Host": "localhost.other.example:80"}, "--allowed-hosts"),
            ({"Origin": "https://other.example", "Content_Type": "text/plain"}, "--allowed-origins"),
            ({"Origin": "null"}, "--allowed-origins"),
        ):
            status, text, _ = answer(url, **headers)
            assert status == 403 and flag in json.loads(text)["error"]["message"]
        assert [answer(url, Host=host)[0] for host in ("localhost:1", "[::1]:1", "BOX.example:80")] == [
            200
        ] * 3
        status, _, headers = answer(url, Origin="https://chat.example")
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://chat.example")


def test_a_key_guards_every_route(folder, monkeypatch):
    monkeypatch.setenv("MLXQ_API_KEY", "sesame")
    with serving(folder, allowed_origins=["*"]) as url:
        for route in ("/health", "/v1/models", "/v1/completions", "/nowhere"):
            assert answer(url, SHORT, "GET", route, Authorization="Bearer é")[0] == 401
        with pytest.raises(openai.AuthenticationError):
            client_of(url).models.list()
        assert client_of(url, "sesame").completions.create(model="any", **SHORT).choices
        assert (
            answer(url, None, "OPTIONS", Origin="https://a.example", Access_Control_Request_Method="POST")[0]
            == 200
        )


def test_listening_beyond_loopback_needs_a_key_or_a_flag(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("MLXQ_API_KEY", raising=False)
    monkeypatch.setattr("mlxq.server.access.is_loopback", lambda host: False)
    with pytest.raises(mlxq.MlxqError, match=r"`api_key`.*no_api_key"):
        mlxq.serve(tmp_path, port=0)
    with serving(folder, no_api_key=True) as url:
        assert answer(url, Host="box.example")[0] == 200


@pytest.mark.parametrize(
    "settings", [{}, {"kv_bits": 8, "kv_group_size": 32}], ids=["batched", "one at a time"]
)
def test_work_stops_when_its_client_leaves(folder, engines, settings):
    with serving(folder, **settings) as url:
        for stream in (False, True):
            with closing(sent(url, ENDLESS | {"stream": stream})):
                wait_until(lambda: any(job.written_tokens for job in list(engines[0]._running)))
            wait_until(lambda: not engines[0]._running)
        assert answer(url)[0] == 200 and len(engines) == 1


def test_the_queue_is_bounded(folder, engines, monkeypatch):
    monkeypatch.setattr(engine, "MOST_WAITING", 1)
    with serving(folder, kv_bits=8, kv_group_size=32) as url, ThreadPoolExecutor(1) as pool:
        with closing(sent(url, ENDLESS)):
            wait_until(lambda: engines[0]._running)
            second = pool.submit(answer, url)
            wait_until(lambda: engines[0]._waiting)
            assert answer(url)[0] == 503
        assert second.result()[0] == 200


def test_prompt_caches_and_the_context_keep_within_the_memory(folder, engines, monkeypatch):
    monkeypatch.setattr(memory, "process_bytes", lambda: 0)
    with serving(folder, max_memory=4_000_000, prefill_step_size=64) as url:
        for i in range(10):
            assert answer(url, SHORT | {"prompt": str(i) * 600})[0] == 200
        wait_until(lambda: not engines[0]._running)
        # Ten caches of 768 tokens would take 7.9 MB.
        assert 0 < engines[0]._caches.nbytes < 4_000_000 - (folder / "model.safetensors").stat().st_size
        assert answer(url, SHORT | {"prompt": "a" * 4000})[0] == 400


def test_a_silent_client_is_dropped(folder, monkeypatch):
    monkeypatch.setattr(ImpatientConnection, "seconds", 0.2)
    with serving(folder) as url, socket.create_connection(("127.0.0.1", urlsplit(url).port), 30) as silent:
        silent.sendall(b"POST /v1/compl")
        assert silent.recv(1) == b"", "uvicorn's H11Protocol has changed"
