"""Answers that follow a JSON schema, and calls that must be made, by masking tokens with llguidance."""

import json
import re
from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any, cast
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from mlxq.errors import MlxqError
from mlxq.replies.calls import Tools
from mlxq.replies.parsers import Parser, Part
from mlxq.replies.text import Detokenizer
from mlxq.upstream.lm import inner_tokenizer
from mlxq.wording import summary

MOST_CHARACTERS = 100_000
"""Of the schemas of one reply, as JSON."""

_MOST_CALLS = 8
"""Of a reply that must call tools. A small model might otherwise never close the list."""

# With free white space, a model that would rather write prose fills its reply with blank lines.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}

_vocabularies: WeakKeyDictionary[Any, LLTokenizer] = WeakKeyDictionary()
_building = Lock()


def vocabulary_of(tokenizer: Any) -> LLTokenizer:
    """The bytes of every token. The first call for a tokenizer takes about a second."""
    with _building:
        if tokenizer not in _vocabularies:
            try:
                stops = sorted(tokenizer.eos_token_ids)
                _vocabularies[tokenizer] = from_tokenizer(inner_tokenizer(tokenizer), eos_token=stops)
            except ValueError as error:
                raise MlxqError(
                    f"llguidance cannot read this model's tokenizer: {summary(error)}."
                ) from error
        return _vocabularies[tokenizer]


def _rule(name: str, schema: Mapping[str, Any]) -> str:
    return f"{name}: %json {json.dumps(dict(schema) | _LAYOUT)}\n"


def _matcher(tokenizer: Any, answer: str, rules: str) -> LLMatcher:
    if len(rules) > MOST_CHARACTERS:
        raise MlxqError(f"The schema has {len(rules):,} characters, and the limit is {MOST_CHARACTERS:,}.")
    grammar = LLMatcher.grammar_from_lark(f"start: /[ \\n]{{1,2}}/? {answer}\n{rules}")
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary_of(tokenizer), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if faults := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
        cause = re.sub(r"^at \d+\(\d+\): ", "", faults.splitlines()[0])[:300]
        raise MlxqError(f"The schema cannot be enforced: {cause}. Simplify it.")
    return matcher


def schema_matcher(tokenizer: Any, schema: Mapping[str, Any]) -> LLMatcher:
    return _matcher(tokenizer, "value", _rule("value", schema))


def call_matcher(tokenizer: Any, tools: Tools) -> LLMatcher:
    """For a JSON list of calls of the required tools."""
    rules = "call: " + " | ".join(f"call{i}" for i in range(len(tools.required))) + "\n"
    for i, name in enumerate(tools.required):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        rules += f'call{i}: {opening} arguments{i} "}}"\n' + _rule(f"arguments{i}", tools.parameters(name))
    more = f'(", " call){{0,{_MOST_CALLS - 1}}}' if tools.is_parallel else ""
    return _matcher(tokenizer, f'"[" call {more} "]"', rules)


class Constraint:
    """Holds one reply's answer to a grammar. Its reasoning, and a call in its own format, stay free."""

    def __init__(self, tokenizer: Any, matcher: LLMatcher, new_parser: Callable[[], Parser]) -> None:
        self._matcher, self._parser, self._text = matcher.deep_copy(), new_parser(), Detokenizer(tokenizer)
        self._stops, self._has_begun, self._has_called = list(tokenizer.eos_token_ids), False, False
        openers = (tokenizer.encode(mark, add_special_tokens=False) for mark in self._parser.openers)
        self._openers = {tokens[0]: tokens[1:] for tokens in openers}
        self._forced: list[int] = []
        """The rest of a mark that the model has begun."""

    @property
    def fault(self) -> str:
        """Why the grammar gave up, if it did. The reply then ends."""
        return self._matcher.get_error().partition("\n")[0]

    def _is_free(self) -> bool:
        return self._has_called or (not self._has_begun and self._parser.part is not Part.ANSWER)

    def add(self, token: int) -> None:
        if token in self._stops:
            return
        if self._forced:
            self._forced.pop(0)
        elif not self._is_free():
            if self._has_begun or self._matcher.validate_tokens([token]):
                self._has_begun = True
                self._matcher.consume_token(token)
            else:
                self._forced = self._openers.pop(token, [])
        if not self._has_begun:
            list(self._parser.feed(self._text.add(token)))
            self._has_called |= self._parser.part is Part.CALL

    def allowed(self, width: int) -> np.ndarray:
        """Which of the tokens [width] may come next."""
        mask = np.zeros(width, bool)
        if self._forced:
            mask[self._forced[0]] = True
        elif self._is_free():
            mask[:], mask[self._stops] = True, self._has_called
        elif not self._matcher.is_stopped():
            bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
            mask[: len(bits)] = bits[:width]
            mask[[] if self._has_begun else list(self._openers)] = True
        mask[self._stops] |= not mask.any()
        return mask

    def __call__(self, reply: mx.array, logits: mx.array) -> mx.array:
        """A logits processor. It must be called once for each token, in order."""
        if len(reply):
            self.add(cast(int, reply[-1].item()))
        return mx.where(mx.array(self.allowed(logits.shape[-1])), logits, -mx.inf)
