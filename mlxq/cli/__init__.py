"""The command line: parse, call one function of `mlxq`, print."""

import importlib
from typing import Any

import click

from mlxq.cli.terminal import show_notices
from mlxq.errors import MlxqError
from mlxq.version import __version__
from mlxq.wording import command_line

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


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f"mlxq.cli.{_COMMANDS[cmd_name]}"), f"{cmd_name}_command")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with command_line(), show_notices():
                return super().invoke(ctx)
        except MlxqError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="mlxq")
def main() -> None:
    """Quantize language models for MLX with mixed precision, and run them."""
