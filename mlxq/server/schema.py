"""The bodies of OpenAI's requests. A field that is not listed here is refused by name."""

import json
import math
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from mlxq.replies.sampling import LARGEST
from mlxq.server.errors import ApiError

_MOST_LOGPROBS = 20


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _bounded(bias: float) -> float:
    if math.isnan(bias):
        raise ValueError("it must be a number")
    return max(-LARGEST, min(bias, LARGEST))


Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_as_list)
]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients write null for what they leave at its default."""
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class _OpenObject(_Object):
    """Its other fields go to the chat template, since clients send back whatever a server gave them."""

    model_config = ConfigDict(extra="allow")


class TextPart(_OpenObject):
    type: Literal["text"]
    text: str


class CalledFunction(_OpenObject):
    name: str
    arguments: str | dict[str, Any] = "{}"


class Call(_OpenObject):
    id: str = ""
    function: CalledFunction


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_OpenObject):
    role: str
    content: Annotated[list[TextPart], BeforeValidator(_as_parts)] = []
    tool_calls: list[Call] = []
    function_call: CalledFunction | None = None
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""


class Function(_OpenObject):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_OpenObject):
    type: Literal["function"]
    function: Function


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Any = None
    continuous_usage_stats: Literal[False] = False


class Request(_Object):
    """What both routes take."""

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Literal[1] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stops = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    top_logprobs: Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] | None = None

    temperature: Annotated[float, Field(ge=0, le=LARGEST)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Annotated[float, Field(ge=0, le=0.5)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0, le=LARGEST)] | None = None
    repetition_context_size: Count | None = None
    presence_penalty: Penalty | None = None
    presence_context_size: Count | None = None
    frequency_penalty: Penalty | None = None
    frequency_context_size: Count | None = None
    logit_bias: dict[TokenId, Annotated[float, AfterValidator(_bounded)]] = {}

    adapters: str = ""
    draft_model: str = ""
    num_draft_tokens: Annotated[int, Field(ge=0, le=256)] | None = None

    # These cannot change the reply.
    model: str = ""
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None


class TextRequest(Request):
    prompt: Annotated[list[str], Field(min_length=1, max_length=1), BeforeValidator(_as_list)]
    echo: bool = False
    logprobs: bool | Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"


Kind = TypeVar("Kind", bound=Request)


def parsed(kind: type[Kind], data: bytes) -> Kind:
    try:
        json.dumps(body := json.loads(data), ensure_ascii=False).encode()
        return kind.model_validate(body)
    except UnicodeEncodeError:
        raise ApiError("The request holds half of a character (a lone surrogate). Remove it.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        name = re.split(r"\.(?:literal|function-|constrained-|bool$)", place)[0].lstrip(".")[:200]
        if fault["type"] == "extra_forbidden":
            raise ApiError(f"This server does not support {name}. Leave it out.", name) from None
        raise ApiError(f"{name or 'The request'} is not valid. {fault['msg']}.", name or None) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request is not valid JSON: {error}.") from None
