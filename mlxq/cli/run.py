"""`generate`, `chat` and `serve`."""

import json
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import progress_bars
from mlxq.environment import launch_rank
from mlxq.progress import notice, silent
from mlxq.runtime.settings import API_KEY_VARIABLE, DEFAULT_MODEL, DEFAULTS
from mlxq.textfile import decode_text
from mlxq.wording import size_text

if TYPE_CHECKING:
    from mlxq.replies.conversation import Conversation
    from mlxq.replies.decoding import Reply
    from mlxq.replies.images import ImageConversation

_DEFAULT_PROMPT = "Why is the sky blue?"
_CHAT_HELP = "/reset forgets the conversation. Ctrl-C stops a reply. /exit or Ctrl-D leaves."

_SETTINGS = {
    "temp": (
        float,
        "Sampling temperature; 0 takes the likeliest token. Default: the model's, as for the next four.",
    ),
    "top_p": (float, "Sample from the likeliest tokens that add up to this probability."),
    "top_k": (int, "Sample from this many tokens; 0 for all."),
    "min_p": (float, "Leave out tokens below this share of the likeliest one's probability."),
    "repetition_penalty": (float, "Above 1, discourages the last 20 tokens."),
    "seed": (int, "Seed of the sampler."),
    "kv_bits": (int, "Quantize the KV cache to this many bits."),
    "kv_group_size": (int, "Group size of the quantized KV cache."),
    "quantized_kv_start": (int, "Quantize the KV cache once it holds this many tokens."),
    "max_kv_size": (int, "Keep only this many tokens in the KV cache."),
    "prefill_step_size": (int, "Prompt tokens to read at a time."),
    "adapter_path": (str, "The folder of a LoRA, DoRA or full fine-tune to apply."),
    "draft_model": (str, "A small model of the same family, for speculative decoding."),
    "num_draft_tokens": (int, "Tokens that the draft model proposes at a time."),
    "max_memory": (str, "All that the process may hold, such as 12GB. Experts that do not fit stay on disk."),
}


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    with suppress(ValueError):
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    raise click.BadParameter("""give a JSON object, such as '{"enable_thinking": false}'.""")


def _names(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _running(
    max_tokens: int, without: tuple[str, ...] = ()
) -> Callable[[options.Callback], options.Callback]:
    """The options that all three commands take."""
    decorators = [
        options.model(DEFAULT_MODEL),
        click.option("--max-tokens", "-m", default=max_tokens, help="The longest reply; -1 for no limit."),
        *(
            click.option(f"--{name.replace('_', '-')}", type=kind, default=DEFAULTS.get(name), help=text)
            for name, (kind, text) in _SETTINGS.items()
            if name not in without
        ),
        click.option(
            "--chat-template-config",
            metavar="JSON",
            callback=_json_object,
            help="Variables of the chat template.",
        ),
        options.revision,
        options.trust_remote_code,
    ]

    def decorate(command: options.Callback) -> options.Callback:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_system_prompt = click.option(
    "--system-prompt", metavar="TEXT", help="The system message of the chat template."
)
_image = click.option(
    "--image",
    metavar="FILE",
    multiple=True,
    help="An image to ask about; repeat for more. Needs the extra `vision`.",
)


def _write(text: str) -> None:
    click.echo(text, nl=False)


def _listeners() -> dict[str, Any]:
    """For one reply: the answer goes to standard output, and the reasoning to standard error."""
    is_reasoning = False

    def on_reasoning(text: str) -> None:
        nonlocal is_reasoning
        is_reasoning = True
        click.secho(text, nl=False, err=True, dim=True)

    def on_text(text: str) -> None:
        nonlocal is_reasoning
        if is_reasoning:
            click.echo("\n", err=True)
        is_reasoning = False
        _write(text)

    return {"on_text": on_text, "on_reasoning": on_reasoning}


def _input_is_waiting() -> bool:
    """A script may leave standard input open and never write to it, so only text that is there counts."""
    if sys.stdin is None or sys.stdin.isatty() or launch_rank() is not None:
        return False
    try:
        return bool(select.select([sys.stdin], [], [], 0.5)[0])
    except (OSError, ValueError):  # not a real file
        return True


def _read_input() -> str:
    return decode_text(sys.stdin.buffer.read(), "Standard input").rstrip("\r\n")


def _prompt(given: str | None, default: str) -> str:
    if given == "-" and launch_rank() is not None:
        raise click.UsageError("mlx.launch never ends standard input. Give the text with --prompt.")
    if given is not None:
        return _read_input() if given == "-" else given
    if _input_is_waiting() and (piped := _read_input()):
        return piped
    if not launch_rank():
        notice(f"No --prompt was given, so asking: {default}")
    return default


def _reads(reply: "Reply") -> str:
    if reply.read_per_token is None:
        return ""
    size = size_text(reply.read_per_token)
    return f"Experts: {reply.expert_hit_rate:.0%} were in memory, and a token read {size}."


def _figures(reply: "Reply") -> str:
    cut = ", stopped by --max-tokens" if reply.finish_reason == "length" else ""
    drafted = f" ({reply.drafted_tokens} drafted)" if reply.drafted_tokens else ""
    return (
        f"Prompt: {reply.prompt_tokens} tokens, {reply.prompt_tokens_per_second:.1f} tokens/s. "
        f"Reply: {len(reply.tokens)} tokens{drafted}, {reply.tokens_per_second:.1f} tokens/s{cut}. "
        f"Peak memory: {reply.peak_memory / 1e9:.2f} GB. {_reads(reply)}"
    ).rstrip()


@click.command("generate", cls=Command, examples=('mlxq generate mlx_model --prompt "Why is the sky blue?"',))
@click.option("--prompt", "-p", metavar="TEXT", help="What to answer; - reads standard input.")
@_image
@_system_prompt
@click.option("--ignore-chat-template", is_flag=True, help="Continue the prompt as it is.")
@click.option("--json-schema", metavar="FILE", help="Hold the answer to this JSON schema.")
@_running(DEFAULTS["max_tokens"])
@click.option("--pipeline", is_flag=True, help="Under mlx.launch, give each rank whole layers.")
def generate_command(model: str, prompt: str | None, **settings: Any) -> None:
    """Stream a reply from MODEL, a folder or Hub id (default: mlx_model)."""
    prompt = _prompt(prompt, "Describe this image." if settings["image"] else _DEFAULT_PROMPT)
    if launch_rank():  # rank 0 speaks for all
        mlxq.generate(model, prompt, progress=silent, **settings)
        return
    with progress_bars() as progress:
        reply = mlxq.generate(model, prompt, progress=progress, **_listeners(), **settings)
    click.echo()
    click.echo(_figures(reply), err=True)


def _next_message() -> str:
    try:
        return input(">>> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        click.echo(err=True)
        return "/exit"


def _answer(conversation: "Conversation | ImageConversation", message: str) -> None:
    try:
        reply = conversation.say(message, **_listeners())
    except KeyboardInterrupt:
        click.echo()
        notice("Stopped.")
        return
    click.echo()
    if reply.finish_reason == "length":
        notice("Stopped by --max-tokens.")
    if reads := _reads(reply):
        notice(reads)


@click.command("chat", cls=Command, examples=("mlxq chat mlx_model --temp 0.7",))
@_image
@_system_prompt
@_running(1024)
def chat_command(model: str, **settings: Any) -> None:
    """Talk with MODEL, a folder or Hub id (default: mlx_model)."""
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing and arrow-key history)
    with progress_bars() as progress:
        conversation = mlxq.chat(model, progress=progress, **settings)
    notice(_CHAT_HELP)
    while (message := _next_message()) not in ("/exit", "/quit"):
        if message == "/reset":
            conversation.reset()
        elif message == "/help":
            notice(_CHAT_HELP)
        elif message:
            _answer(conversation, message)


@click.command("serve", cls=Command, examples=("mlxq serve mlx_model --port 8080",))
@click.option("--host", default="127.0.0.1", help="The address to listen on. Beyond loopback it needs a key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="The port; 0 takes any free one.")
@click.option(
    "--api-key", metavar="KEY", help=f"The key that every request must bear. Default: ${API_KEY_VARIABLE}."
)
@click.option("--no-api-key", is_flag=True, help="Let anyone in, also beyond loopback.")
@click.option("--allowed-origins", metavar="A,B", callback=_names, help="Web pages that may use the server.")
@click.option(
    "--allowed-hosts", metavar="A,B", callback=_names, help="Other names that requests may give the server."
)
@click.option(
    "--context",
    type=int,
    metavar="N",
    help="The most tokens of a prompt and its reply. Default: the model's.",
)
@_running(512, without=("seed", "max_kv_size"))
def serve_command(model: str, **settings: Any) -> None:
    """Serve MODEL (default: mlx_model) through OpenAI's API, until Ctrl-C."""
    with suppress(KeyboardInterrupt), progress_bars() as progress:
        mlxq.serve(
            model,
            on_ready=lambda url: click.echo(f"Serving {model} at {url}"),
            progress=progress,
            **settings,
        )
