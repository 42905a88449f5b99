"""A reply's events as OpenAI's objects: chunks for a stream, or one completion."""

import json
import secrets
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from mlxq.replies.events import End, Event, Reasoning, Scored, Text, ToolCall
from mlxq.replies.grammar import vocabulary_of
from mlxq.server.engine import Job
from mlxq.server.schema import ChatRequest, TextRequest
from mlxq.server.tasks import Served

Json = dict[str, Any]


class Completion:
    """For one request. Give its events to `chunk` as they come, or all of them to `whole`."""

    def __init__(self, served: Served, request: ChatRequest | TextRequest, job: Job) -> None:
        self._served, self._request, self._job = served, request, job
        self._is_chat, self._calls, self._is_first = isinstance(request, ChatRequest), 0, True
        self._offset = 0 if isinstance(request, ChatRequest) else len(request.prompt[0])
        identity = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": request.model or served.name}

    def _token(self, token: int, logprob: float) -> Json:
        vocabulary = vocabulary_of(self._served.tokenizer)
        data = vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    def _logprobs(self, events: Sequence[Event]) -> Json | None:
        if self._job.task.top_logprobs is None:
            return None
        entries = [
            self._token(*event.token) | {"top_logprobs": [self._token(*pair) for pair in event.likeliest]}
            for event in events
            if isinstance(event, Scored)
        ]
        if self._is_chat:
            return {"content": entries, "refusal": None}
        *offsets, self._offset = accumulate((len(entry["token"]) for entry in entries), initial=self._offset)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {t["token"]: t["logprob"] for t in entry["top_logprobs"][::-1]} for entry in entries
            ],
            "text_offset": offsets,
        }

    def _message(self, events: Sequence[Event], text: str, is_chunk: bool) -> Json:
        calls = []
        for call in (event for event in events if isinstance(event, ToolCall)):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            place = {"index": self._calls} if is_chunk else {}
            calls.append(place | {"id": call.id, "type": "function", "function": function})
            self._calls += 1
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        # Clients know the reasoning under either name.
        parts = {"content": text, "reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
        first = {"role": "assistant", "content": None if calls else ""} if self._is_first else {}
        return first | {name: part for name, part in parts.items() if part}

    def _choice(self, events: Sequence[Event], is_chunk: bool) -> Json:
        text = "".join(event.text for event in events if isinstance(event, Text))
        if isinstance(self._request, TextRequest):
            body: Json = {"text": self._request.prompt[0] * (self._request.echo and self._is_first) + text}
        else:
            body = {"delta" if is_chunk else "message": self._message(events, text, is_chunk)}
        self._is_first = False
        reason = next((event.reason for event in events if isinstance(event, End)), None)
        return {"index": 0, **body, "logprobs": self._logprobs(events), "finish_reason": reason}

    def _object(self, choices: list[Json], is_chunk: bool) -> Json:
        kind = "chat.completion" + ".chunk" * is_chunk if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        prompt, written = len(self._job.task.prompt.tokens), self._job.written_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": self._job.cached_tokens}}}

    def chunk(self, events: Sequence[Event]) -> Json:
        return self._object([self._choice(events, True)], True)

    def usage_chunk(self) -> Json:
        return self._object([], True) | self._usage()

    def whole(self, events: Sequence[Event]) -> Json:
        return self._object([self._choice(events, False)], False) | self._usage()
