"""The tools of a request, and their calls read out of a model's text."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlxq.replies.events import Content, Text, ToolCall

CallReader = Callable[[str], list[Content]]
"""From the text between a call's marks to its calls. It raises if the text is not one."""

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tools:
    described: Sequence[Mapping[str, Any]] = ()
    """As OpenAI's API and chat templates have them."""
    required: Sequence[str] = ()
    """If there are any, the reply must call one of these."""
    is_parallel: bool = True

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        return {tool["function"]["name"]: tool["function"] for tool in self.described}

    def parameters(self, name: str) -> Mapping[str, Any]:
        """The JSON schema of a tool's arguments."""
        return {"type": "object"} | dict(self.functions[name].get("parameters") or _NO_PARAMETERS)

    def checked(self, content: Content) -> Content:
        """A call that breaks the schema of a `strict` tool becomes text."""
        if not (isinstance(content, ToolCall) and self.functions.get(content.name, {}).get("strict")):
            return content
        from jsonschema import Draft202012Validator
        from referencing import Registry

        # With an empty registry, no reference is fetched.
        if Draft202012Validator(self.parameters(content.name), registry=Registry()).is_valid(
            content.arguments
        ):
            return content
        return Text(json.dumps({"name": content.name, "arguments": content.arguments}, ensure_ascii=False))


def tool_calls(value: Any) -> list[Content]:
    """From one call or a list of them, as parsers and models give them."""
    calls: list[Content] = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function", item)
        arguments = function.get("arguments", function.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(function["name"], str) and isinstance(arguments, dict)):
            raise ValueError("a call needs a name and an object of arguments")
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # it has to reach the client
        call = ToolCall(function["name"], arguments)
        calls.append(replace(call, id=item["id"]) if isinstance(item.get("id"), str) else call)
    if not calls:
        raise ValueError("there is no call")
    return calls


def json_calls(text: str) -> list[Content]:
    """The calls in the JSON that `text` starts with, and any text after it."""
    value, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    return tool_calls(value) + [Text(text[end:])] * bool(text[end:].strip())
