"""The server's HTTP side: mlx-lm's routes, with an answer for every request."""

import io
import json
import time
from contextlib import suppress
from typing import Any

from mlx_lm.server import APIHandler

from mlxq.runtime.generator import log
from mlxq.runtime.requests import Refusal, Served, checked
from mlxq.wording import summary

_ROUTES = ("/v1/completions", "/v1/chat/completions", "/chat/completions")
_LINGER_SECONDS = 5


class Handler(APIHandler):
    timeout = 60
    """Seconds for which a client may neither send nor read."""

    def __init__(self, served: Served, *arguments: Any, **options: Any) -> None:
        self._served, self._answering = served, False
        super().__init__(*arguments, **options)

    def _send(self, status: int, body: dict[str, Any]) -> None:
        data = json.dumps(body).encode()
        self._headers_buffer: list[bytes] = []  # mlx-lm queues a 200 before it generates
        super()._set_completion_headers(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _set_completion_headers(self, status_code: int = 200) -> None:
        # On a route that exists, 404 is mlx-lm's word for a failure of generation.
        failed = status_code == 404 and self.command == "POST"
        super()._set_completion_headers(500 if failed else status_code)

    def end_headers(self) -> None:
        self._answering = True
        super().end_headers()

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length")
        if self.path not in _ROUTES:
            raise Refusal(f"There is no such route. Post to {' or '.join(_ROUTES[:2])}.", 404)
        if length is None:
            raise Refusal("The request needs a Content-Length header.", 411)
        if not length.strip().isdecimal() or len(length) > 20:
            raise Refusal("Content-Length must be a number of bytes.")
        if int(length) > self._served.most_bytes:
            raise Refusal(
                f"The request has {int(length):,} bytes, and the limit is {self._served.most_bytes:,}. "
                "Shorten the prompt.",
                413,
            )
        try:
            return self.rfile.read(int(length))
        except TimeoutError:
            raise Refusal(f"The rest of the request did not come within {self.timeout} s.", 408) from None

    def _discard_the_rest(self) -> None:
        """To close on unread bytes resets the connection, and a client that is sending misses the answer."""
        deadline = time.monotonic() + _LINGER_SECONDS
        self.connection.settimeout(_LINGER_SECONDS)
        while time.monotonic() < deadline and self.connection.recv(1 << 20):
            pass

    def _complete(self) -> None:
        try:
            data = self._body()
        except Refusal as refusal:
            self._send(refusal.status, {"error": str(refusal)})
            self._discard_the_rest()
            return
        data = json.dumps(checked(data, self._served, chat="chat" in self.path)).encode()
        self.rfile.close()
        self.rfile: Any = io.BytesIO(data)
        self.headers.replace_header("Content-Length", str(len(data)))
        super().do_POST()

    def do_POST(self) -> None:
        with suppress(ConnectionError, TimeoutError):  # the client has gone
            try:
                self._complete()
            except (ConnectionError, TimeoutError):
                raise
            except Refusal as refusal:
                self._send(refusal.status, {"error": str(refusal)})
            except Exception as error:
                log.warning("A request failed: %s", summary(error))
                body = {"error": f"Generation failed: {summary(error)}"}
                if self._answering:
                    self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())
                else:
                    self._send(500, body)

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        tokens, context = (
            self.response_generator.read(request, self.chat_template_kwargs),
            self._served.context,
        )
        if not tokens:
            raise Refusal("The prompt is empty. Give some text.")
        if tokens >= context:
            raise Refusal(
                f"The prompt has {tokens:,} tokens, and the context holds {context:,} with the reply. "
                "Shorten the prompt."
            )
        self.max_tokens: int = min(self.max_tokens, context - tokens)
        super().handle_completion(request, stop_words)

    def handle_models_request(self) -> None:
        """List the served model, where mlx-lm lists the whole Hub cache."""
        model = {"id": self._served.name, "object": "model", "created": self.created, "owned_by": "mlxq"}
        self._send(
            200, {"object": "list", "data": [model]} if self.path.rstrip("/") == "/v1/models" else model
        )

    def log_message(self, format: str, *args: Any) -> None:
        log.info(format, *args)
