"""A model's text divided into reasoning, answer and tool calls. What cannot be parsed stays in the answer."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

from mlxq.corpus.chat import GRANITE_CALL
from mlxq.replies.calls import CallReader, Tools, json_calls, tool_calls
from mlxq.replies.events import Content, Reasoning, Text, ToolCall
from mlxq.replies.text import first_mark
from mlxq.source.chat_format import HARMONY_ENDS, is_harmony


class Part(Enum):
    """What the model is writing. The values are mlx-lm's."""

    ANSWER = "normal"
    REASONING = "reasoning"
    CALL = "tool"
    HEADER = "header"
    """Before a message, in formats that have several in one reply."""


Marks = Mapping[Part, Mapping[str, Part]]
"""Within each part, the marks that end it and the part that each begins."""


class Parser:
    """This one takes all text for the answer."""

    part = Part.ANSWER
    openers: Sequence[str] = ()
    """The marks with which the model may begin reasoning or a call, in place of its answer."""

    def feed(self, text: str) -> Iterator[Content]:
        yield from [Text(text)] * bool(text)

    def finish(self, is_whole: bool) -> Iterator[Content]:
        """What was held back. `is_whole` is false if the reply was cut short."""
        yield from ()


class MarkParser(Parser):
    """For formats in which fixed marks lead from one part to the next. It drops blank lines after a mark."""

    def __init__(self, marks: Marks, first: Part, read_calls: CallReader) -> None:
        self.part, self._marks, self._read_calls = (
            first,
            {part: dict(m) for part, m in marks.items()},
            read_calls,
        )
        self.openers = [
            mark for mark, part in marks[Part.ANSWER].items() if part in (Part.REASONING, Part.CALL)
        ]
        self._unread = self._held = self._opening = ""
        self._follows_mark, self._has_text = first is not Part.ANSWER, False

    def _write(self, text: str) -> Iterator[Content]:
        self._held += text
        if self.part in (Part.CALL, Part.HEADER) or not (
            self._held if self._has_text else self._held.strip()
        ):
            return
        text = self._held.lstrip("\n") if self._follows_mark and not self._has_text else self._held
        self._held, self._has_text = "", True
        yield Reasoning(text) if self.part is Part.REASONING else Text(text)

    def _close_call(self, closing: str, is_whole: bool) -> list[Content]:
        try:
            if is_whole:
                return self._read_calls(self._held)
        except Exception:  # each family's parser fails in its own way
            pass
        return [Text(self._opening + self._held + closing)]

    def _next_part(self, mark: str) -> Part:
        return self._marks[self.part][mark]

    def _advance(self, is_final: bool) -> Iterator[Content]:
        while True:
            place, mark = first_mark(self._unread, self._marks.get(self.part, {}), is_final)
            yield from self._write(self._unread[:place])
            self._unread = self._unread[place + len(mark or "") :]
            if mark is None:
                return
            if (
                (part := self._next_part(mark)) is Part.REASONING
                and self.part is Part.ANSWER
                and self._has_text
            ):
                yield from self._write(mark)  # the answer only quotes it
                continue
            if self.part is Part.CALL:
                yield from self._close_call(mark, True)
            self.part, self._opening, self._held, self._follows_mark, self._has_text = (
                part,
                mark,
                "",
                True,
                False,
            )

    def feed(self, text: str) -> Iterator[Content]:
        self._unread += text
        return self._advance(False)

    def finish(self, is_whole: bool) -> Iterator[Content]:
        yield from self._advance(True)
        if self.part is Part.CALL:
            yield from self._close_call("", is_whole)
        elif not (_HEADER.fullmatch(self._held) if self.part is Part.HEADER else self._follows_mark):
            yield from [Text(self._held)] * bool(self._held)


_HEADER = re.compile(r"\s*(<\|start\|>\w*)?( ?(to=\S*|<\|(channel|constrain)\|> ?\w*|json))*\s*")
"""The start of a header, where a reply was cut short. Anything else in its place is the model's text."""


class HarmonyParser(MarkParser):
    """gpt-oss's format. A message's header names its channel, and for a call its recipient."""

    def __init__(self, has_tools: bool) -> None:
        ends = dict.fromkeys(("<|end|>", *HARMONY_ENDS), Part.HEADER)
        marks = dict.fromkeys(Part, ends) | {Part.HEADER: {"<|message|>": Part.ANSWER}}
        super().__init__(marks, Part.HEADER, self._read_call)
        self._has_tools, self._recipient = has_tools, ""

    def _read_call(self, body: str) -> list[Content]:
        return tool_calls({"name": self._recipient, "arguments": body.strip()})

    def _next_part(self, mark: str) -> Part:
        if self.part is not Part.HEADER:
            return Part.HEADER
        if self._has_tools and (recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", self._held)):
            self._recipient = recipient[1]
            return Part.CALL
        return Part.REASONING if "<|channel|>analysis" in self._held else Part.ANSWER


_FIELDS = {"tool_calls": Part.CALL} | dict.fromkeys(
    ("thinking", "reasoning", "reasoning_content"), Part.REASONING
)


class TemplateParser(Parser):
    """transformers' parser, for a tokenizer that describes its replies in a `response_template`."""

    def __init__(self, tokenizer: Any, prompt: str, tools: Tools) -> None:
        template = tokenizer.response_template
        fields = {n: f for n, f in template["fields"].items() if tools.described or n != "tool_calls"}
        self._parser = tokenizer.get_response_parser(
            template | {"fields": fields}, prefix=prompt, tools=list(tools.described)
        )
        opens = [field.get("open", []) for name, field in fields.items() if name in _FIELDS]
        self.openers = [mark for one in opens for mark in ([one] if isinstance(one, str) else one)]
        is_marked = all(field.keys() & {"open", "open_pattern"} for field in fields.values())
        self.part = self._between = Part.HEADER if is_marked else Part.ANSWER
        self._unreported, self._blank, self._has_failed, self._has_text = "", "", False, False
        self._is_unanswered = True
        list(self._contents(self._parser.initial_events))  # these are the prompt's

    def _reported(self, text: str) -> None:
        self._unreported = self._unreported.partition(text)[2] if text else self._unreported

    def _contents(self, events: list[dict[str, Any]]) -> Iterator[Content]:
        for event in events:
            part = _FIELDS.get(event["field"], Part.ANSWER)
            self.part = self._between if event["type"] == "region_close" else part
            if event["type"] != "region_chunk":
                self._blank, self._has_text = "", False
                if event["type"] == "region_close" and part is Part.CALL:
                    yield from tool_calls(event["value"])
                    self._unreported, self._is_unanswered = "", False
            elif part is not Part.CALL:
                self._reported(event["text"])
                self._blank += event["text"]
                if self._has_text or self._blank.strip():
                    text = self._blank if self._has_text else self._blank.lstrip("\n")
                    self._blank, self._has_text = "", True
                    self._is_unanswered &= part is Part.REASONING
                    yield Reasoning(text) if part is Part.REASONING else Text(text)

    def _guarded(self, events: Callable[[], list[dict[str, Any]]]) -> Iterator[Content]:
        try:
            if not self._has_failed:
                yield from self._contents(events())
        except Exception:  # it raises on a malformed call, and cannot go on
            self._has_failed, self.part = True, Part.ANSWER
        if self._has_failed and self._unreported:
            text, self._unreported = self._unreported, ""
            yield Text(text)

    def feed(self, text: str) -> Iterator[Content]:
        for character in text:  # one at a time, so that a failure loses nothing that came before it
            self._unreported += character
            yield from self._guarded(partial(self._parser.feed, character))

    def finish(self, is_whole: bool) -> Iterator[Content]:
        self._has_failed |= self.part is Part.CALL and not is_whole
        was_outside = self.part is Part.HEADER
        yield from self._guarded(lambda: self._parser.finalize()[1])
        if was_outside and self._is_unanswered and self._unreported.strip():
            yield Text(self._unreported)


class JsonCallParser(Parser):
    """Another parser, and calls that have no marks: an answer that is JSON with the name of a tool."""

    _STARTS = ("[", "{", "<|python_tag|>")

    def __init__(self, inner: Parser, tools: Tools) -> None:
        self._inner, self._tools, self.openers = inner, tools, inner.openers
        self._held: str | None = ""
        """The answer so far, while it may be a call."""

    @property
    def part(self) -> Part:  # type: ignore[override]
        return self._inner.part

    def _sifted(self, contents: Iterator[Content]) -> Iterator[Content]:
        for content in contents:
            if self._held is None or not isinstance(content, Text):
                yield content
                continue
            self._held += content.text
            if first_mark(self._held.lstrip(), self._STARTS, False)[0]:
                content, self._held = Text(self._held), None
                yield content

    def feed(self, text: str) -> Iterator[Content]:
        return self._sifted(self._inner.feed(text))

    def finish(self, is_whole: bool) -> Iterator[Content]:
        yield from self._sifted(self._inner.finish(is_whole))
        if not self._held:
            return
        try:
            found = json_calls(self._held.lstrip().removeprefix(self._STARTS[-1]))
        except (ValueError, LookupError, AttributeError, RecursionError):
            found = []
        names = {call.name for call in found if isinstance(call, ToolCall)}
        yield from found if names and names <= self._tools.functions.keys() else [Text(self._held)]


def _marked(tokenizer: Any, prompt: str, tools: Tools) -> MarkParser:
    """From the marks and the parser of calls that mlx-lm finds for a tokenizer."""
    marks, first = defaultdict[Part, dict[str, Part]](dict, {Part.ANSWER: {}}), Part.ANSWER
    marks[Part.ANSWER] |= dict.fromkeys(tokenizer.structural_markers, Part.ANSWER)
    if tokenizer.has_thinking:
        marks[Part.ANSWER][tokenizer.think_start] = Part.REASONING
        marks[Part.REASONING][tokenizer.think_end] = Part.ANSWER
        first = Part.REASONING if prompt.rstrip().endswith(tokenizer.think_start) else first
    for name, transitions in tokenizer.response_transitions.items():
        for mark, then in transitions:
            marks[Part(name)][mark] = Part(then) if tools.described or then != "tool" else Part.ANSWER
    starts, end, read = list[str](), "", json_calls
    if tokenizer.has_tool_calling:
        starts, end = [tokenizer.tool_call_start], tokenizer.tool_call_end

        def read(text: str) -> list[Content]:
            return tool_calls(tokenizer.tool_parser(text, list(tools.described)))

    elif GRANITE_CALL in str(tokenizer.chat_template):
        starts = [GRANITE_CALL, "<tool_call>"]  # the small models often write the second
    if tools.described:
        marks[Part.ANSWER] |= dict.fromkeys(starts, Part.CALL)
        marks[Part.CALL] |= {end: Part.ANSWER} if end else {}
    return MarkParser(marks, Part(tokenizer.response_initial_state or first.value), read)


def chat_parser(tokenizer: Any, prompt: str, tools: Tools, is_json: bool = False) -> Parser:
    """For the reply to a `prompt` that the chat template wrote. With `is_json`, JSON is the answer itself."""
    marked = Tools() if tools.required else tools  # a call that is forced is written as bare JSON
    parser: Parser
    if is_harmony(tokenizer):
        parser = HarmonyParser(bool(marked.described))
    elif getattr(tokenizer, "response_template", None):
        parser = TemplateParser(tokenizer, prompt, marked)
    else:
        parser = _marked(tokenizer, prompt, marked)
    has_marks = tokenizer.has_tool_calling or not isinstance(parser, MarkParser) or is_harmony(tokenizer)
    takes_bare = tools.required or (tools.described and not has_marks and not is_json)
    return JsonCallParser(parser, tools) if takes_bare else parser
