"""A text or a conversation as tokens, with what it takes to read the reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from mlxq.corpus.chat import chat_text, text_tokens
from mlxq.errors import MlxqError
from mlxq.replies.calls import Tools
from mlxq.replies.parsers import Parser, chat_parser

if TYPE_CHECKING:
    from llguidance import LLMatcher

Schema = Mapping[str, Any] | None


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    new_parser: Callable[[], Parser] = Parser
    tools: Tools = field(default_factory=Tools)
    grammar: "LLMatcher | None" = None
    """What the answer must follow."""


def check_text(text: str) -> None:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MlxqError(f"The prompt is not UTF-8 at character {error.start + 1}. Convert it.") from error


def _constrained(prompt: Prompt, tokenizer: Any, schema: Schema) -> Prompt:
    if schema is None and not prompt.tools.required:
        return prompt
    from mlxq.replies.grammar import call_matcher, schema_matcher

    if schema is None or prompt.tools.required:
        return replace(prompt, grammar=call_matcher(tokenizer, prompt.tools))
    return replace(prompt, grammar=schema_matcher(tokenizer, schema))


def text_prompt(tokenizer: Any, text: str, schema: Schema = None) -> Prompt:
    """For a reply that continues `text`, and is all answer."""
    if not (tokens := text_tokens(tokenizer, text)):
        raise MlxqError("The prompt is empty. Give some text.")
    return _constrained(Prompt(tokens), tokenizer, schema)


def chat_prompt(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    tools: Tools | None = None,
    schema: Schema = None,
) -> Prompt:
    """Raises TemplateError if the chat template cannot take the conversation or the tools."""
    tools = tools or Tools()
    text = chat_text(tokenizer, messages, tools.described, variables)
    new_parser = partial(chat_parser, tokenizer, text, tools, schema is not None)
    return _constrained(
        Prompt(tokenizer.encode(text, add_special_tokens=False), new_parser, tools), tokenizer, schema
    )
