"""A request to the server, checked before it can reach the batch that all clients share."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

_BYTES_A_TOKEN = 32
_SPARE_BYTES = 1 << 20
_STOPS, _STOP_CHARACTERS = 64, 1024
_LARGE = 10_000
"""A bias or penalty that decides any choice of token, and that float16 still holds."""

_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "max_completion_tokens": (int, 1, math.inf),
    "n": (int, 1, 1),
    "temperature": (float, 0, _LARGE),
    "top_p": (float, 0, 1),
    "top_k": (int, 0, math.inf),
    "min_p": (float, 0, 1),
    "xtc_probability": (float, 0, 1),
    "xtc_threshold": (float, 0, 0.5),
    "repetition_penalty": (float, 0, _LARGE),
    "presence_penalty": (float, -_LARGE, _LARGE),
    "frequency_penalty": (float, -_LARGE, _LARGE),
    "repetition_context_size": (int, 0, 2**31 - 1),
    "presence_context_size": (int, 0, 2**31 - 1),
    "frequency_context_size": (int, 0, 2**31 - 1),
    "top_logprobs": (int, -1, 11),
    "num_draft_tokens": (int, 0, 256),
    "seed": (int, -(2**63), 2**64 - 1),
}
_KINDS = {
    "true or false": (bool, ("stream", "logprobs")),
    "a string": (str, ("model", "adapters", "draft_model")),
    "an object": (dict, ("stream_options", "logit_bias", "chat_template_kwargs", "role_mapping")),
    "a list": (list, ("messages", "tools")),
}
_NOT_VARIABLES = {"chat_template", "tokenize", "return_dict", "return_tensors", "padding", "truncation"}
"""Arguments of `apply_chat_template`, which takes a template's variables in the same call."""


class Refusal(Exception):
    """The client's fault, with the HTTP status to answer with."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Served:
    """What requests are checked against."""

    name: str
    vocabulary: int
    context: int
    """The most tokens of a prompt and its reply."""
    adapter: str | None
    draft: str | None
    defaults: dict[str, Any]

    @property
    def most_bytes(self) -> int:
        """Of a request. It keeps the tokenizer from working on what could never fit the context."""
        return _SPARE_BYTES + _BYTES_A_TOKEN * self.context


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:40]}..."


def _parsed(data: bytes) -> dict[str, Any]:
    """Clients write null for what they leave at its default."""
    try:
        body = json.loads(data)
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise Refusal("The request holds half of a character (a lone surrogate). Remove it.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Refusal(f"The request must be a JSON object, not {_shown(body)}.")
    return {name: value for name, value in body.items() if value is not None}


def _check_kinds(body: dict[str, Any]) -> None:
    for expected, (kind, names) in _KINDS.items():
        for name in names:
            if name in body and not isinstance(body[name], kind):
                raise Refusal(f"{name} must be {expected}, not {_shown(body[name])}.")
    for name, (kind, low, high) in _NUMBERS.items():
        if name not in body:
            continue
        if type(value := body[name]) not in (int, kind) or not low <= value <= high:
            span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
            expected = f"{'an integer' if kind is int else 'a number'} {span}" if low < high else str(low)
            raise Refusal(f"{name} must be {expected}, not {_shown(value)}.")
        body[name] = kind(value)


def _prompt(prompt: Any) -> str:
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if not isinstance(prompt, str):
        raise Refusal(f"prompt must be one string, not {_shown(prompt)}. Send a request for each prompt.")
    return prompt


def _check_messages(messages: list[Any]) -> None:
    if not messages:
        raise Refusal("messages must hold at least one message.")
    for i, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise Refusal(f"messages[{i}] must be an object with a role, not {_shown(message)}.")
        content = message.get("content")
        if isinstance(content, list):
            # mlx-lm would download an image's URL before it found that it has no use for it.
            for part in content:
                if not (
                    isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
                ):
                    raise Refusal(f"This server takes text only, and messages[{i}] holds {_shown(part)}.")
        elif not isinstance(content, str | None):
            raise Refusal(f"The content of messages[{i}] must be a string or a list, not {_shown(content)}.")


def _stops(stop: Any) -> list[str]:
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > _STOPS or not all(isinstance(s, str) and len(s) <= _STOP_CHARACTERS for s in stops):
        raise Refusal(f"stop must be up to {_STOPS} strings of up to {_STOP_CHARACTERS} characters.")
    return [s for s in stops if s]


def _logit_bias(given: dict[str, Any], vocabulary: int) -> dict[int, float]:
    """MLX does not check an index, so one outside the vocabulary would change another client's logits."""
    biases = {}
    for key, value in given.items():
        try:
            token, bias = int(key), float(value)
        except (TypeError, ValueError, OverflowError):
            token, bias = -1, math.nan
        if not 0 <= token < vocabulary or math.isnan(bias):
            raise Refusal(
                f"logit_bias must map token ids from 0 to {vocabulary - 1} to numbers, "
                f"not {_shown(key)} to {_shown(value)}."
            )
        biases[token] = max(-_LARGE, min(bias, _LARGE))
    return biases


def _check_loaded(body: dict[str, Any], served: Served) -> None:
    for name, loaded in (("adapters", served.adapter), ("draft_model", served.draft)):
        asked = body.get(name) or "default_model"
        if asked != "default_model" and not (loaded and os.path.abspath(asked) == os.path.abspath(loaded)):
            raise Refusal(
                f"This server was not started with {_shown(asked)} as its {name}, and a request loads "
                f"nothing. Leave out {name}, or start a server with it."
            )


def checked(data: bytes, served: Served, *, chat: bool) -> dict[str, Any]:
    """The body of a request, with the server's defaults, in a form that mlx-lm cannot fail on."""
    body = _parsed(data)
    _check_kinds(body)
    _check_loaded(body, served)
    body = served.defaults | body
    if chat:
        _check_messages(body.get("messages", []))
    else:
        body["prompt"] = _prompt(body.get("prompt"))
    if odd := _NOT_VARIABLES & set(body.get("chat_template_kwargs", ())):
        raise Refusal(f"chat_template_kwargs is for the template's variables. Leave out {min(odd)}.")
    body["stop"] = _stops(body.get("stop", []))
    body["logit_bias"] = _logit_bias(body.get("logit_bias", {}), served.vocabulary)
    body["stream_options"] = {"include_usage": False} | body.get("stream_options", {})
    if body["top_k"] >= served.vocabulary:  # it leaves out no token
        body["top_k"] = 0
    if body["temperature"] < 1 / _LARGE:  # its inverse would overflow the logits
        body["temperature"] = 0.0
    if body.get("seed") == -1:  # llama.cpp's clients mean "any" by it
        del body["seed"]
    elif "seed" in body:
        body["seed"] %= 2**64
    return body
