"""Run a model: one reply, a conversation or a server."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice, silent
from mlxq.runtime.conversation import Conversation
from mlxq.runtime.decoding import OnText, Reply, chat_tokens, check_text, decode, limited, seed
from mlxq.runtime.images import ImageConversation, Images
from mlxq.runtime.loading import load, open_for_running
from mlxq.runtime.settings import Settings, completed
from mlxq.walk.ranks import launched_group
from mlxq.wording import argument, command


def _check_image_settings(settings: Settings) -> None:
    if unusable := [name for name in ("adapter_path", "draft_model") if settings.get(name)]:
        raise MlxqError(f"{argument(unusable[0])} is for text only. Leave it out, or {argument('image')}.")


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    image: Images = (),
    on_text: OnText | None = None,
    system_prompt: str | None = None,
    ignore_chat_template: bool = False,
    chat_template_config: Mapping[str, Any] | None = None,
    pipeline: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **settings: Unpack[Settings],
) -> Reply:
    """Answer `prompt` with an MLX folder or Hub model. `on_text` gets the reply as it is made.

    `settings` are mlx-lm's: `max_tokens`, `temp`, `adapter_path`, `draft_model` and the rest of `Settings`.
    Under `mlx.launch` each rank holds a slice of every layer, or whole layers with `pipeline`.
    `image` is one or more files to ask about.

        print(mlxq.generate("mlx_model", "Why is the sky blue?", max_tokens=64).text)
    """
    settings = completed(settings)
    check_text(prompt + (system_prompt or ""))
    loading: dict[str, Any] = {
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "progress": progress,
    }
    if image:
        _check_image_settings(settings)
        seeing = ImageConversation(
            model, image, settings, system_prompt, chat_template_config or {}, **loading
        )
        seed(settings)
        return (
            seeing.complete(prompt, on_text) if ignore_chat_template else seeing.say(prompt, on_text=on_text)
        )
    opened = open_for_running(model, settings, revision, trust_remote_code)
    if opened.tokenizer.has_chat_template and not ignore_chat_template:
        messages = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        tokens = chat_tokens(
            opened, [*messages, {"role": "user", "content": prompt}], chat_template_config or {}
        )
    else:
        if system_prompt is not None:
            notice("The system prompt is left out, since no chat template is in use.")
        tokens = opened.tokenizer.encode(prompt)
    settings = limited(opened, len(tokens), settings)
    loaded = load(opened, settings, progress, pipeline)
    seed(settings)
    return decode(loaded, tokens, settings, on_text)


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
    conversation: Conversation | ImageConversation
    if image:
        _check_image_settings(settings)
        conversation = ImageConversation(model, image, *opening, **loading)
    else:
        opened = open_for_running(model, settings, revision, trust_remote_code)
        conversation = Conversation(load(opened, settings, progress), *opening)
    seed(settings)
    return conversation


def serve(
    model: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    context: int | None = None,
    on_ready: Callable[[str], None] | None = None,
    allowed_origins: Sequence[str] = (),
    chat_template_config: Mapping[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **settings: Unpack[Settings],
) -> None:
    """Run mlx-lm's OpenAI-style server for one model, until KeyboardInterrupt.

    `on_ready` gets the base URL once the model is loaded; port 0 takes any free one. `settings` are the
    defaults of each request. `context` limits the tokens of a prompt and its reply; the default is the
    model's own limit.

        mlxq.serve("mlx_model", port=8080, on_ready=print)
    """
    from mlxq.runtime.server import run_server  # only a server needs the HTTP modules

    settings = completed(settings)
    if unused := [
        name for name in ("seed", "repetition_penalty", "max_kv_size") if settings.get(name) is not None
    ]:
        raise MlxqError(f"mlx-lm's server has no default {argument(unused[0])}. Leave it out.")
    if context is not None and context < 2:
        raise MlxqError(f"{argument('context')} cannot be {context}. Give the most tokens of a request.")
    _require_one_rank("serve")
    run_server(
        lambda: load(open_for_running(model, settings, revision, trust_remote_code), settings, progress),
        settings,
        host=host,
        port=port,
        context=context,
        allowed_origins=allowed_origins,
        template_options=chat_template_config or {},
        on_ready=on_ready,
    )
