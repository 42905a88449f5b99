"""A record of a data set, in any of the usual shapes, as a document."""

import json
from typing import Any

from mlxq.errors import MlxqError

Document = dict[str, Any]
"""`text`; or `messages` and `tools`, with the `place` that they were read from."""

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question")
_CONTEXTS = ("input", "context")
_REPLIES = ("output", "completion", "response", "answer", "chosen")
FIELDS = ("text", *_CONVERSATIONS, *_PROMPTS)
"""A record with one of these is of a known shape."""

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "a number")


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` that is filled in, or else the first that is there at all."""
    present = [name for name in names if fields.get(name) is not None]
    return next((name for name in present if fields[name]), present[0] if present else None)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= set(value) or {"from", "value"} <= set(value))


def _message(turn: Any, label: str) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise ValueError(f'{label} is {_kind(turn)}, not an object with "role" and "content"')
    if not (role := str(turn.get("role") or turn.get("from") or "")):
        raise ValueError(f'{label} has no "role"')
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise ValueError(f"{label} has a part that is not text")
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | None):
        raise ValueError(f"the content of {label} is {_kind(content)}, not a string")
    if not isinstance(calls := turn.get("tool_calls") or [], list):
        raise ValueError(f'"tool_calls" of {label} is {_kind(calls)}, not a list')
    if not all(isinstance(call, dict) and isinstance(call.get("function") or {}, dict) for call in calls):
        raise ValueError(f'a tool call of {label} is not an object with a "function"')
    return turn | {"role": _ROLES.get(role, role), "content": content or ""}


def _messages(turns: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(turns, list):
        raise ValueError(f'"{name}" is {_kind(turns)}, not a list of turns')
    return [_message(turn, f'turn {i} of "{name}"') for i, turn in enumerate(turns, 1)]


def _said(fields: dict[str, Any], name: str | None, role: str) -> list[dict[str, Any]]:
    """A field as a list of chat turns. It may be one already, as in TRL's data sets."""
    value = fields.get(name or "")
    if isinstance(value, list):
        return _messages(value, str(name))
    if isinstance(value, dict):
        raise ValueError(f'"{name}" is an object, not a string')
    return [] if value in (None, "") else [{"role": role, "content": str(value)}]


def _answers(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The reply that a log of OpenAI's API keeps beside the request's messages."""
    response = fields.get("response") or fields
    choices = response.get("body", response).get("choices") if isinstance(response, dict) else None
    first = choices[0] if isinstance(choices, list) and choices else None
    return [_message(first["message"], "the reply")] if isinstance(first, dict) and "message" in first else []


def _tools(fields: dict[str, Any]) -> list[Any] | None:
    """ShareGPT's data sets hold the list as JSON text, and older logs call it `functions`."""
    tools = fields.get("tools") or fields.get("functions") or None
    if not isinstance(tools := json.loads(tools) if isinstance(tools, str) else tools, list | None):
        raise ValueError(f'"tools" is {_kind(tools)}, not a list')
    return tools and [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
        for tool in tools
    ]


def _exchange(fields: dict[str, Any], prompt: str) -> list[dict[str, Any]]:
    """The turns of an Alpaca record, or of a prompt and its completion."""
    if not (reply := _first(fields, _REPLIES)):
        raise ValueError(f'it has "{prompt}" but no "output", "completion" or "response"')
    question, answer = _said(fields, prompt, "user"), _said(fields, reply, "assistant")
    for context in _said(fields, _first(fields, _CONTEXTS), "user"):
        if question:
            question[-1]["content"] += f"\n\n{context['content']}"
        else:
            question = [context]
    if answer and answer[0]["role"] != "assistant":  # a preference record repeats its prompt in its reply
        return answer
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
        raise ValueError('"history" is not a list of [question, answer] pairs')
    earlier = [
        {"role": role, "content": str(said)}
        for pair in history
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]
    return _said(fields, "system", "system") + earlier + question + answer


def _document(record: Any) -> Document:
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list):
        return {"messages": _messages(record, "messages"), "tools": None}
    if not isinstance(record, dict):
        raise ValueError(f"the record is {_kind(record)}, not an object")
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    if isinstance(request := fields.get("request") or fields.get("body"), dict) and "messages" in request:
        fields |= request
    if isinstance(fields.get("text"), str):
        return {"text": fields["text"]}
    if name := _first(fields, _CONVERSATIONS):
        return {"messages": _messages(fields[name], name) + _answers(fields), "tools": _tools(fields)}
    if name := _first(fields, _PROMPTS):
        return {"messages": _exchange(fields, name), "tools": _tools(fields)}
    if "text" in fields:
        raise ValueError(f'"text" is {_kind(fields["text"])}, not a string')
    if isinstance(fields.get("content"), str):  # data sets of code
        return {"text": fields["content"]}
    found = ", ".join(json.dumps(key[:30]) for key in list(fields)[:6]) or "no fields"
    raise ValueError(
        f'the record has {found}, but needs "text", "messages", "conversations", '
        '"instruction" and "output", or "prompt" and "completion"'
    )


def to_document(record: Any, place: str) -> Document:
    """`place` names the record in messages, such as `a.jsonl, line 3`."""
    try:
        document = _document(record)
        json.dumps(document, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:  # no tokenizer takes it
        half = json.dumps(error.object[error.start])
        raise MlxqError(f"{place}: {half} is only half of a character. Remove it.") from None
    except (ValueError, RecursionError) as error:
        raise MlxqError(f"{place}: {error}. Fix the record, or remove it.") from None
    return document if "text" in document else document | {"place": place}
