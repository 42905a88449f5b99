"""The command line: parse, call one function of `mlxq`, print."""

import importlib
import signal
import sys
from importlib.util import find_spec
from typing import Any

import click

from mlxq.cli.terminal import show_notices
from mlxq.environment import launch_rank
from mlxq.errors import MlxqError
from mlxq.version import __version__
from mlxq.wording import command_line, printable

_COMMANDS = {
    "quantize": "quantize",
    "plan": "plan",
    "recipes": "plan",
    "search": "search",
    "ladder": "ladder",
    "verify": "verify",
    "eval": "evaluate",
    "generate": "run",
    "chat": "run",
    "serve": "run",
    "publish": "publish",
    "export": "export",
    "inspect": "export",
}
"""The module of `mlxq.cli` that holds each command, as `<name>_command`."""

_LAST_SECONDS = 10

_MAY_NEED_TORCH = {"--image", "--calibration", "--tasks", "--trust-remote-code"}
"""Flags that run a processor of images, or other people's code."""


def hide_torch(arguments: list[str]) -> None:
    """transformers imports PyTorch wherever it finds it, which costs up to 0.6 GB and some seconds."""
    if _MAY_NEED_TORCH & {argument.partition("=")[0] for argument in arguments}:
        return
    if find_spec("torch") and not {"torch", "transformers"} & sys.modules.keys():
        sys.modules["torch"] = None  # type: ignore[assignment]
        importlib.import_module("mlxq.source.architecture")  # transformers looks once, at this import
        del sys.modules["torch"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command = getattr(importlib.import_module(f"mlxq.cli.{_COMMANDS[cmd_name]}"), f"{cmd_name}_command")
        command.short_help = command.get_short_help_str(limit=sys.maxsize)  # click would cut it to one line
        return command

    def invoke(self, ctx: click.Context) -> Any:
        hide_torch(ctx.args)
        if launch_rank() is not None:
            # When one rank fails, mlx.launch ends all at once. This leaves each the time to say why.
            signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_LAST_SECONDS))
        try:
            with command_line(), show_notices():
                return super().invoke(ctx)
        except MlxqError as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="mlxq")
def main() -> None:
    """Quantize language models for MLX with mixed precision, and run them.

    \b
    To quantize a small MoE model and try it:
      mlxq quantize --recipe 2bit-moe.json
      mlxq generate --prompt "Why is the sky blue?"
    """
