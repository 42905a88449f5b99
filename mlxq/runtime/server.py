"""mlx-lm's OpenAI-style server, given one model that mlxq loads."""

import json
import logging
import socket
import threading
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from http.server import ThreadingHTTPServer
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache
from mlx_lm.server import APIHandler, ModelProvider, ResponseGenerator, get_system_fingerprint
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlxq.device.inference import generating
from mlxq.errors import MlxqError
from mlxq.runtime.loading import Loaded
from mlxq.runtime.settings import Settings
from mlxq.wording import argument

_CACHED_PROMPTS = 10


class _ThreadCleanup:
    """Held in a thread-local, so that it frees MLX's state of that thread before `join` returns.

    MLX would free it a moment later, and abort the process if Python were exiting by then.
    """

    def __del__(self) -> None:
        mx.clear_streams()


class _OneModel(ModelProvider):
    """Answers to any model name. mlx-lm's own provider would download whatever a request names."""

    def __init__(self, arguments: Namespace, load: Callable[[], Loaded]) -> None:
        super().__init__(arguments)
        self._open, self._thread = load, threading.local()
        self.name: Future[str] = Future()

    def load_default(self) -> None:
        """Runs in the generation thread: MLX computes a lazy array only in the thread that made it."""
        self._thread.cleanup = _ThreadCleanup()
        try:
            loaded = self._open()
            self.model, self.tokenizer, self.model_key = (
                loaded.model,
                loaded.tokenizer,
                (loaded.name, None, None),
            )
            self.is_batchable = all(hasattr(cache, "merge") for cache in make_prompt_cache(self.model))
        except Exception as error:
            self.name.set_exception(error)
        else:
            self.name.set_result(loaded.name)

    def load(self, *names: str | None) -> tuple[Any, Any]:
        return self.model, self.tokenizer


class _Handler(APIHandler):
    def handle_models_request(self) -> None:
        """List the served model, where mlx-lm lists the whole Hub cache."""
        model = {"id": self.response_generator.model_provider.name.result(), "object": "model"}
        model |= {"created": self.created, "owned_by": "mlxq"}
        body = {"object": "list", "data": [model]} if self.path.rstrip("/") == "/v1/models" else model
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        if (origin := self.headers.get("Origin")) and {origin, "*"} & set(
            self.response_generator.cli_args.allowed_origins
        ):
            self.send_header("Access-Control-Allow-Origin", origin)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: Any) -> None:
        logging.getLogger("mlxq.requests").info(format, *args)


def _arguments(settings: Settings, origins: Sequence[str], template_options: Mapping[str, Any]) -> Namespace:
    """What `mlx_lm.server` would parse from its command line, whose parser it does not export."""
    unused = ("model", "adapter_path", "draft_model", "chat_template", "prompt_cache_bytes")
    return Namespace(
        **settings,
        **dict.fromkeys(unused),
        allowed_origins=list(origins),
        chat_template_args=dict(template_options),
        trust_remote_code=False,
        pipeline=False,
        num_draft_tokens=3,
        decode_concurrency=32,
        prompt_concurrency=8,
    )


def _bind(host: str, port: int) -> ThreadingHTTPServer:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return type("Server", (ThreadingHTTPServer,), {"address_family": family})((host, port), _Handler)
    except (OSError, OverflowError, UnicodeError) as error:
        raise MlxqError(
            f"Cannot listen on {host}, port {port}: {error}. Change {argument('host')} or {argument('port')}."
        ) from error


def run_server(
    load: Callable[[], Loaded],
    settings: Settings,
    *,
    host: str,
    port: int,
    allowed_origins: Sequence[str],
    template_options: Mapping[str, Any],
    on_ready: Callable[[str], None] | None,
) -> None:
    with _bind(host, port) as server, generating():
        maybe_set_recommended_wired_limit()
        provider = _OneModel(_arguments(settings, allowed_origins, template_options), load)
        generator = ResponseGenerator(provider, LRUPromptCache(_CACHED_PROMPTS))
        try:
            provider.name.result()
            server.RequestHandlerClass = partial(
                _Handler, generator, system_fingerprint=get_system_fingerprint()
            )
            if on_ready:
                on_ready(f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/v1")
            server.serve_forever()
        finally:
            generator.stop_and_join()
