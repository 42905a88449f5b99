"""A conversation or a text as the model reads it. Replies, calibration and evaluation all come here."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product, takewhile
from typing import Any

from mlxq.errors import MlxqError
from mlxq.wording import summary

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]] | None
_Change = Callable[[list[Message]], list[Message]]

GRANITE_CALL = "<|tool_call|>"
"""Granite 3 writes a JSON list of calls after this. Its template leaves that to the message's content."""


class TemplateError(MlxqError):
    """The chat template raises, or leaves out a part of the conversation. The message is the cause alone."""


def _call(call: Mapping[str, Any], number: int) -> Message:
    function = dict(call.get("function") or call)
    if isinstance(arguments := function.get("arguments") or {}, str):
        with suppress(ValueError):  # a model may have written arguments that are not JSON
            arguments = json.loads(arguments)
    described = {"name": function.get("name", ""), "arguments": arguments}
    return {"id": call.get("id") or f"call{number:05}", "type": "function", "function": described}


def _standard(messages: Sequence[Mapping[str, Any]], template: str) -> list[Message]:
    """Messages as OpenAI's API writes them, in the spelling that templates expect."""
    roles = {"function": "tool"} | ({} if "developer" in template else {"developer": "system"})
    result: list[Message] = []
    names: dict[str, str] = {}
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None}
        content = message.get("content", "")
        message["content"] = content if isinstance(content, str) else "".join(p["text"] for p in content)
        message["role"] = roles.get(message["role"], message["role"])
        calls = [*message.pop("tool_calls", ()), *filter(None, [message.pop("function_call", None)])]
        if calls := [_call(call, len(names) + i) for i, call in enumerate(calls)]:
            message["tool_calls"] = calls
            names |= {call["id"]: call["function"]["name"] for call in calls}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            message["reasoning_content"] = reasoning
            if not (calls and message["content"]):  # gpt-oss's template refuses all three together
                message.setdefault("thinking", reasoning)
        result.append(message)
    return result


def _functions_changed(messages: list[Message], change: Callable[[Message], Message]) -> list[Message]:
    def changed(calls: list[Message]) -> Message:
        return {"tool_calls": [call | {"function": change(call["function"])} for call in calls]}

    return [m | changed(m["tool_calls"]) if "tool_calls" in m else m for m in messages]


def _arguments_as_json(messages: list[Message]) -> list[Message]:
    return _functions_changed(
        messages, lambda f: f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)}
    )


def _calls_as_content(messages: list[Message], mark: str) -> list[Message]:
    written = [dict(message) for message in messages]
    for message in written:
        if calls := message.pop("tool_calls", None):
            message["content"] += mark + json.dumps([call["function"] for call in calls], ensure_ascii=False)
    return written


def _content_in_parts(messages: list[Message]) -> list[Message]:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def _one_system(messages: list[Message]) -> list[Message]:
    """The opening system messages as one. A later one keeps its place, as the user's."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    joined = [{"role": "system", "content": "\n\n".join(m["content"] for m in opening)}] * bool(opening)
    return joined + [m | {"role": "user"} if m["role"] == "system" else m for m in messages[len(opening) :]]


def _forms(messages: list[Message], tools: Tools, template: str) -> Iterator[tuple[_Change, ...]]:
    """The ways in which templates want a conversation, the commonest first. Each is a series of changes."""
    calls: list[_Change] = [list]
    if any("tool_calls" in message for message in messages):
        mark = GRANITE_CALL if GRANITE_CALL in template else ""
        calls += [_arguments_as_json, lambda given: _calls_as_content(given, mark)]
    openings: list[_Change] = [list]
    if tools and messages[0]["role"] != "system":  # some list the tools in the system message only
        openings.append(lambda given: [{"role": "system", "content": ""}, *given])
    if any(message["role"] == "system" for message in messages[1:]):
        openings.append(_one_system)
    contents: list[_Change] = [list, _content_in_parts]
    return product(calls, openings, contents)


def _variations(messages: list[Message], tools: Tools) -> Iterator[tuple[str, list[Message], Tools]]:
    """The conversation with one part changed. A template that gives the same text leaves that part out."""
    for part, role in (("what the user said", "user"), ("the results of tools", "tool")):
        if any(message["role"] == role for message in messages):
            yield (
                part,
                [m | {"content": m["content"] + "?"} if m["role"] == role else m for m in messages],
                tools,
            )
    if any(message["role"] == "system" for message in messages[1:]):
        later = [m | {"content": m["content"] + "?"} if m["role"] == "system" else m for m in messages[1:]]
        yield "a later system message", [messages[0], *later], tools
    if any("tool_calls" in message for message in messages):
        yield "tool calls", _functions_changed(messages, lambda f: f | {"name": f"{f['name']}_"}), tools
    if tools:
        yield "tools", messages, None


def chat_text(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    tools: Tools = None,
    variables: Mapping[str, Any] | None = None,
    *,
    reply: bool = True,
) -> str:
    """The conversation through the model's Jinja or Python template. With `reply`, up to where one begins."""
    template = str(tokenizer.chat_template or "")
    standard, causes = _standard(messages, template), []

    def apply(form: tuple[_Change, ...], messages: list[Message], tools: Tools) -> str:
        for change in form:
            messages = change(messages)
        named = dict(variables or {}) | ({"tools": list(tools)} if tools else {})
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **named)

    def left_out(form: tuple[_Change, ...], text: str) -> str | None:
        for part, *varied in _variations(standard, tools):
            with suppress(Exception):
                if apply(form, *varied) == text:  # type: ignore[arg-type]
                    return part
        return None

    for form in _forms(standard, tools, template):
        try:
            text = apply(form, standard, tools)
        except Exception as error:  # a template may raise anything
            causes.append(summary(error))
            continue
        if not (part := left_out(form, text)):
            return text
        causes.append(f"it has no place for {part}")
    raise TemplateError(causes[0])


def opening_tokens(tokenizer: Any) -> list[int]:
    """What every text that the model was trained on starts with: usually the BOS token, or nothing."""
    whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    if added := whole[: whole.index(bare[0])]:
        return added
    # Some tokenizers leave the BOS token to the template. Others give that name to the mark of every turn.
    if (bos := tokenizer.bos_token) and tokenizer.has_chat_template:
        with suppress(TemplateError):
            text = chat_text(tokenizer, [{"role": "user", "content": "a"}])
            return [tokenizer.bos_token_id] if text.startswith(bos) and text.count(bos) == 1 else []
    return []


def text_tokens(tokenizer: Any, text: str, opening: list[int] | None = None) -> list[int]:
    """A text that the model is to continue, with its `opening_tokens` once."""
    opening = opening_tokens(tokenizer) if opening is None else opening
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return tokens if tokens[: len(opening)] == opening else opening + tokens
