"""A request as a `Task` for the model, or a refusal. Nothing here runs the model."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from random import Random
from typing import Any

from mlxq.corpus.chat import TemplateError, chat_text
from mlxq.errors import MlxqError
from mlxq.replies.calls import Tools
from mlxq.replies.grammar import schema_matcher, vocabulary_of
from mlxq.replies.prompts import Prompt, Schema, chat_prompt, text_prompt
from mlxq.replies.sampling import Sampling
from mlxq.replies.writer import Task
from mlxq.runtime.settings import Settings
from mlxq.server.errors import ApiError
from mlxq.server.schema import ChatRequest, Request, TextRequest

_BYTES_A_TOKEN, _SPARE_BYTES = 32, 1 << 20

_NOT_VARIABLES = {
    *("chat_template", "tokenize", "return_dict", "return_tensors", "padding", "truncation", "max_length"),
    *("tools", "add_generation_prompt", "continue_final_message", "conversation", "messages"),
}
"""Arguments of `apply_chat_template`, which takes a template's variables in the same call."""


def _schema(request: Request) -> Schema:
    wanted = request.response_format
    if wanted.type == "json_schema" and not wanted.json_schema:
        raise ApiError("response_format needs a json_schema with a schema.", "response_format")
    if wanted.type == "json_schema" and wanted.json_schema:
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted.type == "json_object" else None


def _tools(request: ChatRequest) -> Tools:
    choice, names = request.tool_choice, [tool.function.name for tool in request.tools]
    if choice == "none":
        return Tools()
    required = [] if choice == "auto" else names if isinstance(choice, str) else [choice.function.name]
    if choice != "auto" and not (required and set(required) <= set(names)):
        raise ApiError("tool_choice asks for a tool that is not among tools. Add it there.", "tool_choice")
    described = [tool.model_dump(exclude_unset=True) for tool in request.tools]
    return Tools(described, required, request.parallel_tool_calls and isinstance(choice, str))


def _messages(request: ChatRequest) -> list[dict[str, Any]]:
    return [message.model_dump(exclude_unset=True) for message in request.messages]


@dataclass(frozen=True)
class Served:
    """The model as requests see it."""

    name: str
    tokenizer: Any
    vocabulary: int
    """The width of its logits."""
    context: int
    """The most tokens of a prompt and its reply."""
    sampling: Sampling
    settings: Settings
    variables: Mapping[str, Any]
    """Of the chat template."""

    @property
    def most_bytes(self) -> int:
        """Of a request. It keeps the tokenizer from working on what could never fit the context."""
        return _SPARE_BYTES + _BYTES_A_TOKEN * self.context

    def _check_loaded(self, request: Request) -> None:
        for name, setting in (("adapters", "adapter_path"), ("draft_model", "draft_model")):
            asked, loaded = getattr(request, name) or "default_model", self.settings.get(setting)
            if asked != "default_model" and not (
                loaded and os.path.abspath(asked) == os.path.abspath(str(loaded))
            ):
                raise ApiError(
                    f"This server was started with other {name}, and a request loads nothing. Leave it out.",
                    name,
                )

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        if odd := _NOT_VARIABLES & request.chat_template_kwargs.keys():
            message = f"chat_template_kwargs is for the template's variables. Leave out {min(odd)}."
            raise ApiError(message, "chat_template_kwargs")
        effort, template, own = request.reasoning_effort, str(self.tokenizer.chat_template), dict[str, Any]()
        if effort == "none" and "enable_thinking" in template:
            own["enable_thinking"] = False
        elif effort and "reasoning_effort" in template:
            own["reasoning_effort"] = effort
        elif effort and (effort != "none" or self.tokenizer.has_thinking):
            raise ApiError(
                "This model's chat template has no reasoning_effort. Leave it out.", "reasoning_effort"
            )
        return dict(self.variables) | own | request.chat_template_kwargs

    def _chat_prompt(self, request: ChatRequest) -> Prompt:
        if not self.tokenizer.has_chat_template:
            raise ApiError(f"{self.name} has no chat template. Post to /v1/completions.", "messages")
        tools = _tools(request)
        try:
            for name in (name for name, function in tools.functions.items() if function.get("strict")):
                schema_matcher(self.tokenizer, tools.parameters(name))
            return chat_prompt(
                self.tokenizer, _messages(request), self._variables(request), tools, _schema(request)
            )
        except TemplateError as cause:
            field = "tools" if str(cause).endswith("place for tools") else "messages"
            raise ApiError(f"The model's chat template cannot take this request: {cause}.", field) from cause

    def _top_logprobs(self, request: ChatRequest | TextRequest) -> int | None:
        count = request.top_logprobs if isinstance(request.logprobs, bool) else request.logprobs
        if request.logprobs is False and not count:
            return None
        if isinstance(request, TextRequest) and request.echo:
            raise ApiError("This server has no logprobs for a prompt. Leave out echo or logprobs.", "echo")
        vocabulary_of(self.tokenizer)  # for the bytes of tokens
        return count or 0

    def _sampling(self, request: Request) -> Sampling:
        biases = {int(token): bias for token, bias in request.logit_bias.items()}
        # MLX does not check an index, so one outside the vocabulary would change another client's logits.
        if max(biases, default=0) >= self.vocabulary:
            raise ApiError(f"logit_bias takes token ids from 0 to {self.vocabulary - 1}.", "logit_bias")
        return self.sampling.changed(vars(request) | {"temp": request.temperature, "logit_bias": biases})

    def task(self, request: ChatRequest | TextRequest) -> Task:
        self._check_loaded(request)
        try:
            if isinstance(request, ChatRequest):
                prompt = self._chat_prompt(request)
            else:
                prompt = text_prompt(self.tokenizer, request.prompt[0], _schema(request))
            top_logprobs = self._top_logprobs(request)
        except MlxqError as error:
            raise ApiError(str(error)) from error
        if (room := self.context - len(prompt.tokens)) < 1:
            raise ApiError(
                f"The prompt has {len(prompt.tokens):,} tokens, and the context holds {self.context:,} with "
                "the reply. Shorten the prompt.",
                code="context_length_exceeded",
            )
        wanted = request.max_completion_tokens or request.max_tokens or self.settings["max_tokens"]
        random = Random(None if request.seed == -1 else request.seed)  # llama.cpp's clients mean "any" by -1
        stops = [stop for stop in request.stop if stop]
        return Task(
            prompt,
            room if wanted < 0 else min(wanted, room),
            self._sampling(request),
            random,
            stops,
            top_logprobs,
        )

    def checkpoints(self, request: ChatRequest, tokens: list[int]) -> list[int]:
        """The lengths that later prompts are likely to share: its system prompt, and all its messages."""
        messages, places = _messages(request), set()
        system = [message for message in messages[:1] if message["role"] in ("system", "developer")]
        for start in [messages] + [[*system, {"role": "user", "content": "."}]] * bool(
            system or request.tools
        ):
            with suppress(TemplateError):
                text = chat_text(
                    self.tokenizer, start, _tools(request).described, self._variables(request), reply=False
                )
                pairs = zip(self.tokenizer.encode(text, add_special_tokens=False), tokens, strict=False)
                places.add(len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))))
        return sorted(place for place in places if 0 < place < len(tokens) - 1)
