"""Run a model: one reply, a conversation or a server."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice, silent
from mlxq.replies.conversation import Conversation, next_prompt
from mlxq.replies.decoding import OnText, Reply, Transcript, decode, most_tokens, seeded
from mlxq.replies.images import ImageConversation, Images
from mlxq.replies.parsers import Parser
from mlxq.replies.prompts import Schema, check_text, text_prompt
from mlxq.replies.sampling import default_sampling
from mlxq.replies.writer import Task
from mlxq.runtime.loading import load, open_for_running
from mlxq.runtime.memory import PLANNED_TOKENS
from mlxq.runtime.settings import API_KEY_VARIABLE, TEXT_ON_ONE_RANK, Settings, completed
from mlxq.textfile import read_text
from mlxq.walk.ranks import launched_group
from mlxq.wording import argument, command

_MOST_SCHEMA_CHARACTERS = 1 << 22


def _check_image_settings(settings: Settings, json_schema: object = None) -> None:
    unusable = [name for name in TEXT_ON_ONE_RANK if settings.get(name)] + ["json_schema"] * (
        json_schema is not None
    )
    if unusable:
        raise MlxqError(f"{argument(unusable[0])} is for text only. Leave it out, or {argument('image')}.")


def _read_schema(given: Schema | str | os.PathLike[str]) -> Schema:
    if not isinstance(given, str | os.PathLike):
        return given
    try:
        schema = json.loads(read_text(os.path.expanduser(given), _MOST_SCHEMA_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise MlxqError(f"{given} is not valid JSON ({error}). Fix it.") from error
    if not isinstance(schema, dict):
        raise MlxqError(f"{given} must hold a JSON schema, which is an object. Fix it.")
    return schema


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    image: Images = (),
    on_text: OnText | None = None,
    on_reasoning: OnText | None = None,
    json_schema: Schema | str | os.PathLike[str] = None,
    system_prompt: str | None = None,
    ignore_chat_template: bool = False,
    chat_template_config: Mapping[str, Any] | None = None,
    pipeline: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **settings: Unpack[Settings],
) -> Reply:
    """Answer `prompt` with an MLX folder or Hub model. `on_text` gets the answer as it is made.

    `settings` are `max_tokens`, `temp`, `max_memory`, `adapter_path` and the rest of `Settings`. The answer
    follows `json_schema`, a dict or a file. `image` is one or more files to ask about. Under `mlx.launch`
    each rank holds a slice of every layer, or whole layers with `pipeline`.

        print(mlxq.generate("mlx_model", "Why is the sky blue?", max_tokens=64).text)
    """
    settings = completed(settings)
    check_text(prompt + (system_prompt or ""))
    loading: dict[str, Any] = {
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "progress": progress,
    }
    schema, variables = _read_schema(json_schema), chat_template_config or {}
    if image:
        _check_image_settings(settings, schema)
        seeing = ImageConversation(model, image, settings, system_prompt, variables, **loading)
        if ignore_chat_template:
            return seeing.complete(prompt, Transcript(on_text), Parser())
        return seeing.say(prompt, on_text=on_text, on_reasoning=on_reasoning)
    opened = open_for_running(model, settings, revision, trust_remote_code)
    if opened.tokenizer.has_chat_template and not ignore_chat_template:
        messages = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        asked = next_prompt(opened, [*messages, {"role": "user", "content": prompt}], variables, schema)
    else:
        if not ignore_chat_template:
            notice(f"{opened.name} has no chat template, so it continues the prompt as it is.")
        if system_prompt is not None:
            notice("The system prompt is left out, since no chat template is in use.")
        asked = text_prompt(opened.tokenizer, prompt, schema)
    length = len(asked.tokens)
    planned = min(most_tokens(opened, length, settings), max(settings["max_tokens"], PLANNED_TOKENS))
    loaded = load(opened, settings, progress, (length, length + planned), pipeline)
    sampling = default_sampling(loaded.generation, settings)
    task = Task(asked, most_tokens(loaded, length, settings), sampling, seeded(settings))
    cache = loaded.new_cache(settings["max_kv_size"])
    return decode(loaded, task, settings, Transcript(on_text, on_reasoning), cache)


def _require_one_rank(job: str) -> None:
    if launched_group():
        raise MlxqError(f"{command(job)} runs on one machine. Under mlx.launch, use {command('generate')}.")


def chat(
    model: str | os.PathLike[str],
    *,
    image: Images = (),
    system_prompt: str | None = None,
    chat_template_config: Mapping[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **settings: Unpack[Settings],
) -> Conversation | ImageConversation:
    """Load a model for a conversation, which keeps its history and its prompt cache between turns.

    `image` is one or more files that come with the first message.

        conversation = mlxq.chat("mlx_model", temp=0.7)
        print(conversation.say("Name a prime.").text, conversation.say("And the next?").text)
    """
    settings = completed(settings)
    check_text(system_prompt or "")
    _require_one_rank("chat")
    loading: dict[str, Any] = {
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "progress": progress,
    }
    opening = settings, system_prompt, chat_template_config or {}
    if image:
        _check_image_settings(settings)
        return ImageConversation(model, image, *opening, **loading)
    opened = open_for_running(model, settings, revision, trust_remote_code)
    return Conversation(load(opened, settings, progress), *opening)


def serve(
    model: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    context: int | None = None,
    on_ready: Callable[[str], None] | None = None,
    api_key: str | None = None,
    no_api_key: bool = False,
    allowed_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
    chat_template_config: Mapping[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **settings: Unpack[Settings],
) -> None:
    """Serve one model through OpenAI's API, until KeyboardInterrupt.

    `on_ready` gets the base URL once the model is loaded; port 0 takes any free one. `settings` are the
    defaults of each request. `context` limits the tokens of a prompt and its reply; the default is the
    model's own limit. `api_key`, or else MLXQ_API_KEY, guards every route. A `host` beyond loopback needs
    one, or `no_api_key`.

        mlxq.serve("mlx_model", port=8080, on_ready=print)
    """
    from mlxq.server.access import Access, is_loopback  # only a server needs the HTTP modules
    from mlxq.server.listening import listen, run_server

    settings = completed(settings)
    if unused := [name for name in ("seed", "max_kv_size") if settings.get(name) is not None]:
        raise MlxqError(f"The server has no default {argument(unused[0])}. Leave it out.")
    if context is not None and context < 2:
        raise MlxqError(f"{argument('context')} cannot be {context}. Give the most tokens of a request.")
    _require_one_rank("serve")
    if api_key is not None and (no_api_key or not api_key.strip()):
        raise MlxqError(f"Give either a key as {argument('api_key')}, or {argument('no_api_key', True)}.")
    key = None if no_api_key else (api_key or os.environ.get(API_KEY_VARIABLE, "")).strip()
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (is_loopback(address) or key or no_api_key):
            raise MlxqError(
                f"On {host or address}, other machines could use the server. Give {argument('api_key')} "
                f"or set {API_KEY_VARIABLE}, or give {argument('no_api_key', True)} to let anyone in."
            )
        hosts = [*allowed_hosts, host] if is_loopback(address) else allowed_hosts
        access = Access(key, allowed_origins, hosts, is_loopback(address))
        loaded = load(open_for_running(model, settings, revision, trust_remote_code), settings, progress)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        variables = chat_template_config or {}
        run_server(listener, access, loaded, settings, context, variables, lambda: on_ready and on_ready(url))
