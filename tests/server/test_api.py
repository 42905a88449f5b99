"""OpenAI's fields, through the official client."""

import json
from typing import Literal

import mlx.core as mx
import mlx_lm
import openai
import pydantic
import pytest
from models import make_model
from reciting import GRANITE, WEATHER, make_reciter
from serving import client_of, serving

ASK = {"model": "any", "messages": [{"role": "user", "content": "Go"}]}
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


class Rating(pydantic.BaseModel):
    verdict: Literal["good", "bad"]
    is_sure: bool


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    reply = [
        "<think>",
        "Cold?",
        "</think>",
        "Action",
        " Observation",
        ": none",
        "<tool_call>",
        CALL,
        "</tool_call>",
    ]
    with serving(make_reciter(tmp_path_factory.mktemp("agent"), reply)) as url:
        yield client_of(url)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("plain"), dtype=mx.float32)


@pytest.fixture(scope="module")
def plain(folder):
    with serving(folder, max_tokens=6) as url:
        yield client_of(url)


def both(client, **request):
    """The choice as one answer, and as the client joins it from a stream."""
    with client.chat.completions.stream(**ASK | request) as stream:
        for _ in stream:
            pass
        return client.chat.completions.create(**ASK | request).choices[
            0
        ], stream.current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_reasoning_text_and_a_call_and_then_its_result(agent):
    for choice in both(agent, tools=[WEATHER]):
        assert (choice.message.reasoning, choice.message.content) == ("Cold?", "Action Observation: none")
        assert (calls_of(choice), choice.finish_reason) == ([("weather", {"city": "Oslo"})], "tool_calls")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "-3"}
        history = [*ASK["messages"], choice.message, result]
        assert agent.chat.completions.create(model="any", messages=history, tools=[WEATHER]).choices


def test_a_stop_string_inside_a_token_ends_the_reply(agent):
    for choice in both(agent, stop=["Observation:"]):
        assert (choice.message.content, choice.finish_reason) == ("Action ", "stop")


@pytest.mark.parametrize("wanted", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_call_is_forced_after_the_reasoning(agent, wanted):
    for choice in both(agent, tools=[WEATHER], tool_choice=wanted, max_tokens=600):
        assert (choice.message.reasoning, choice.finish_reason) == ("Cold?", "tool_calls")
        assert not choice.message.content
        assert all(call in [("weather", {"city": c}) for c in ("Oslo", "Bern")] for call in calls_of(choice))
    assert not both(agent, tools=[WEATHER], tool_choice="none")[0].message.tool_calls


def test_json_answers(agent):
    assert isinstance(
        agent.chat.completions.parse(**ASK, response_format=Rating).choices[0].message.parsed, Rating
    )
    choice, _ = both(agent, response_format={"type": "json_object"}, max_tokens=9)
    assert choice.message.content.lstrip().startswith("{")


def test_a_model_may_call_a_tool_in_place_of_its_json_answer(tmp_path):
    with serving(make_reciter(tmp_path, ["<|tool_call|>", f"[{CALL}]"], GRANITE, ["<|tool_call|>"])) as url:
        for more in ({}, {"response_format": {"type": "json_object"}}):
            for choice in both(client_of(url), tools=[WEATHER], **more):
                assert calls_of(choice) == [("weather", {"city": "Oslo"})] and not choice.message.content


def test_logprobs_are_those_of_the_sampled_tokens(plain, folder):
    model, tokenizer = mlx_lm.load(str(folder))
    logits = model(mx.array([tokenizer.encode("<|user|>Go<|end|><|assistant|>")]))[0, -1]
    expected = sorted((logits - mx.logsumexp(logits)).tolist(), reverse=True)
    for choice in both(plain, logprobs=True, top_logprobs=20, temperature=2, seed=3):
        first, entries = choice.logprobs.content[0], choice.logprobs.content
        assert [top.logprob for top in first.top_logprobs] == pytest.approx(expected[:20], abs=1e-4)
        assert first.logprob < expected[0] and pytest.approx(first.logprob, abs=1e-4) in expected
        assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == choice.message.content
    assert [entry.top_logprobs for entry in both(plain, logprobs=True)[0].logprobs.content] == [[]] * 6
    legacy = plain.completions.create(model="any", prompt="Go", logprobs=2).choices[0].logprobs
    assert (
        legacy.token_logprobs == [max(top.values()) for top in legacy.top_logprobs]
        and legacy.text_offset[0] == 2
    )


def test_echo_usage_and_fields_that_change_nothing(plain):
    text = plain.completions.create(model="any", prompt="Go").choices[0].text
    assert (
        plain.completions.create(model="any", prompt="Go", echo=True, user="me").choices[0].text
        == f"Go{text}"
    )
    *_, last = plain.chat.completions.create(
        **ASK, stream=True, stream_options={"include_usage": True}, store=False
    )
    assert (last.object, last.choices, last.usage.total_tokens) == ("chat.completion.chunk", [], 5 + 6)
    assert plain.chat.completions.create(**ASK).usage.prompt_tokens_details.cached_tokens == 4


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("tools", [WEATHER]),
        ("reasoning_effort", "high"),
        ("n", 2),
        ("web_search_options", {}),
        ("audio", {"voice": "a"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(plain, field, value):
    with pytest.raises(openai.BadRequestError, match=field) as refusal:
        plain.chat.completions.create(**ASK, extra_body={field: value})
    assert (refusal.value.param, refusal.value.type) == (field, "invalid_request_error")


def test_reasoning_effort_reaches_a_template_that_has_it(tmp_path):
    (make_model(tmp_path) / "chat_template.jinja").write_text(
        "{{ reasoning_effort }}{{ messages[0].content }}"
    )
    with serving(tmp_path, max_tokens=1) as url:
        reply = client_of(url).chat.completions.create(**ASK, reasoning_effort="high")
    assert reply.usage.prompt_tokens == len("highGo")
