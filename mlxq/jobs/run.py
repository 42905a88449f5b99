"""Run a model: one reply, a conversation or a server."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice, silent
from mlxq.runtime.conversation import Conversation
from mlxq.runtime.decoding import OnText, Reply, chat_tokens, check_text, decode, seed
from mlxq.runtime.loading import load
from mlxq.runtime.settings import Settings, completed
from mlxq.runtime.sharding import launched_group
from mlxq.wording import argument, command


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    *,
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

        print(mlxq.generate("mlx_model", "Why is the sky blue?", max_tokens=64).text)
    """
    settings = completed(settings)
    check_text(prompt + (system_prompt or ""))
    loaded = load(
        model,
        settings,
        revision=revision,
        trust_remote_code=trust_remote_code,
        progress=progress,
        pipeline=pipeline,
    )
    if loaded.tokenizer.has_chat_template and not ignore_chat_template:
        messages = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        tokens = chat_tokens(
            loaded, [*messages, {"role": "user", "content": prompt}], chat_template_config or {}
        )
    else:
        if system_prompt is not None:
            notice("The system prompt is left out, since no chat template is in use.")
        tokens = loaded.tokenizer.encode(prompt)
    seed(settings)
    return decode(loaded, tokens, settings, on_text)


def _require_one_rank(job: str) -> None:
    if launched_group():
        raise MlxqError(f"{command(job)} runs on one machine. Under mlx.launch, use {command('generate')}.")


def chat(
    model: str | os.PathLike[str],
    *,
    system_prompt: str | None = None,
    chat_template_config: Mapping[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **settings: Unpack[Settings],
) -> Conversation:
    """Load a model for a conversation, which keeps its history and its prompt cache between turns.

    conversation = mlxq.chat("mlx_model", temp=0.7)
    print(conversation.say("Name a prime.").text, conversation.say("And the next?").text)
    """
    settings = completed(settings)
    check_text(system_prompt or "")
    _require_one_rank("chat")
    loaded = load(model, settings, revision=revision, trust_remote_code=trust_remote_code, progress=progress)
    seed(settings)
    return Conversation(loaded, settings, system_prompt, chat_template_config or {})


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
        partial(
            load, model, settings, revision=revision, trust_remote_code=trust_remote_code, progress=progress
        ),
        settings,
        host=host,
        port=port,
        context=context,
        allowed_origins=allowed_origins,
        template_options=chat_template_config or {},
        on_ready=on_ready,
    )
