"""From tokens to events: text, stop strings, reasoning and tool calls."""

import json
from functools import partial

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reciting import CHANNELS, GRANITE, HARMONY, LLAMA, QWEN, THINKING, WEATHER, write_tokenizer

from mlxq.replies.calls import Tools
from mlxq.replies.events import End, Reasoning, Text, ToolCall
from mlxq.replies.parsers import Parser, chat_parser
from mlxq.replies.prompts import Prompt
from mlxq.replies.sampling import Sampling
from mlxq.replies.writer import ReplyWriter, Task
from mlxq.source.architecture import load_tokenizer

WORDS = ["ab", "abc", " a", " b c", "c ", ">\n", "><", '"}', "<t"]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
OSLO = ("weather", {"city": "Oslo"})
RESPONSE_TEMPLATE = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}
FAMILIES = {
    "qwen": {"template": QWEN, "marks": THINKING},
    "sentencepiece": {"template": QWEN, "marks": THINKING[:2], "sentencepiece": True},
    "granite": {"template": GRANITE, "marks": ["<|tool_call|>"]},
    "llama": {"template": LLAMA, "marks": ["<|python_tag|>"]},
    "mistral": {"template": LLAMA + "{# [TOOL_CALLS] #}", "marks": ["[TOOL_CALLS]", "[ARGS]"]},
    "harmony": {"template": HARMONY, "marks": CHANNELS, "eos": "<|return|>"},
    "described": {"template": LLAMA, "response_template": RESPONSE_TEMPLATE},
}
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    for name, traits in FAMILIES.items():
        write_tokenizer(root / name, words=WORDS, **traits)
    return {name: load_tokenizer(root / name) for name in FAMILIES}


def written(tokenizer, tokens, new_parser=Parser, tools=None, **task):
    """The answer, reasoning, calls and finish reason of a reply whose last token is the last allowed."""
    prompt, events = Prompt([0], new_parser, tools or Tools()), []
    writer = ReplyWriter(tokenizer, Task(prompt, len(tokens), Sampling(), **task))
    for token in tokens:
        events += [] if writer.has_ended else writer.add(token, mx.zeros(1))
    assert [isinstance(event, End) for event in events] == [False] * (len(events) - 1) + [True]
    text, reasoning = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Text, Reasoning))
    calls = [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)]
    return text, reasoning, calls, events[-1].reason


def parsed(tokenizer, pieces, prompt="<|assistant|>", tools=Tools([WEATHER]), ends=True):  # noqa: B008
    tokens = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    new_parser = partial(chat_parser, tokenizer, prompt, tools)
    return written(tokenizer, tokens + [tokenizer.eos_token_id] * ends, new_parser, tools)


@pytest.mark.parametrize("family", ["qwen", "sentencepiece"])
@seeded
@given(data=st.data(), stops=st.lists(st.text("abc é", min_size=1, max_size=3), max_size=3))
def test_pieces_join_into_what_the_tokenizer_decodes_up_to_the_first_stop(tokenizers, family, data, stops):
    tokenizer = tokenizers[family]
    words = st.text("abc é😀\n", max_size=4).map(partial(tokenizer.encode, add_special_tokens=False))
    any_token = st.integers(0, len(tokenizer) + 3).filter(lambda token: token not in tokenizer.eos_token_ids)
    runs = data.draw(st.lists(words | any_token.map(lambda token: [token]), max_size=10))
    tokens = [*(token for run in runs for token in run), data.draw(any_token)]
    whole = tokenizer.decode(tokens)
    end = min((whole.index(stop) for stop in stops if stop in whole), default=None)
    assert written(tokenizer, tokens, stop=stops) == (
        whole[:end],
        "",
        [],
        "length" if end is None else "stop",
    )


CALLS = f"<tool_call>\n{CALL}\n</tool_call>"
BROKEN = '<tool_call>{"name": "weather", </tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Cold?<|end|><|start|>assistant"
REPLIES = [
    *(
        (family, reply, expected)
        for family in ("qwen", "sentencepiece")
        for reply, expected in [
            ("<think>\nCold?</think>\n\nYes, <think> é", ("Yes, <think> é", "Cold?", [])),
            (f"<think>Cold?</think>\n\n{CALLS}\n{CALLS}\n", ("", "Cold?", [OSLO] * 2)),
            (f"One moment. {CALLS}", ("One moment. ", "", [OSLO])),
            (f"a {BROKEN} b <tool_", (f"a {BROKEN} b <tool_", "", [])),
        ]
    ),
    ("granite", f"<|tool_call|>[{CALL}, {CALL}] Done", (" Done", "", [OSLO] * 2)),
    ("granite", f"[{CALL}]", ("", "", [OSLO])),
    ("granite", "[1] is a source", ("[1] is a source", "", [])),
    ("llama", "<|python_tag|>" + CALL.replace("arguments", "parameters"), ("", "", [OSLO])),
    ("llama", '{"name": "Ada"}', ('{"name": "Ada"}', "", [])),
    ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', ("", "", [OSLO])),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes", ("Yes", "Cold?", [])),
    (
        "harmony",
        ANALYSIS + '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}',
        ("", "Cold?", [OSLO]),
    ),
    ("harmony", "No channel at all", ("No channel at all", "", [])),
    ("described", f"<think>Cold?</think>\nWait<call>{CALL}</call>", ("Wait", "Cold?", [OSLO])),
    ("described", 'Wait<call>{"name": </call> more', ('Wait<call>{"name": </call> more', "", [])),
]


@pytest.mark.parametrize(("family", "reply", "expected"), REPLIES)
@settings(seeded, max_examples=15)
@given(data=st.data())
def test_a_reply_parses_alike_wherever_it_is_cut(tokenizers, family, reply, expected, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(reply)), max_size=8)))
    pieces = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, len(reply)], strict=True)]
    assert parsed(tokenizers[family], pieces) == (*expected, "tool_calls" if expected[2] else "stop")


def test_a_prompt_may_open_the_reasoning(tokenizers):
    for family in ("qwen", "described"):
        found = parsed(tokenizers[family], ["Cold?</think>Yes"], "<|assistant|><think>\n")
        assert found == ("Yes", "Cold?", [], "stop")
    assert parsed(tokenizers["qwen"], ["Yes"], "<|user|><think><|end|><|assistant|>")[0] == "Yes"


@pytest.mark.parametrize(("family", "text"), [("qwen", f"<tool_call>{CALL}"), ("described", f"<call>{CALL}")])
def test_a_call_that_is_cut_short_or_unasked_for_stays_text(tokenizers, family, text):
    assert parsed(tokenizers[family], [text], ends=False) == (text, "", [], "length")
    assert parsed(tokenizers[family], [text], tools=Tools()) == (text, "", [], "stop")


def test_a_harmony_call_ends_the_reply(tokenizers):
    pieces = [' to=functions.weather<|channel|>commentary<|message|>{"city": "Oslo"}<|call|>', "made up"]
    assert parsed(tokenizers["harmony"], pieces) == ("", "", [OSLO], "tool_calls")


def test_strict_tools_and_single_calls(tokenizers):
    strict = Tools([WEATHER | {"function": WEATHER["function"] | {"strict": True}}])
    text, _, calls, _ = parsed(tokenizers["qwen"], [CALLS.replace("Oslo", "Rome"), CALLS], tools=strict)
    assert (json.loads(text)["arguments"], calls) == ({"city": "Rome"}, [OSLO])
    assert parsed(tokenizers["qwen"], [CALLS] * 2, tools=Tools([WEATHER], is_parallel=False))[2] == [OSLO]
