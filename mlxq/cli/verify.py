"""`mlxq verify`."""

from typing import Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import progress_bars, say
from mlxq.wording import printable


@click.command("verify", cls=Command, examples=("mlxq verify mlx_model --source ./my-model",))
@click.argument("folder", metavar="[DIR]", default="mlx_model")
@click.option(
    "--source", metavar="MODEL", help="Also prove each lossless claim and account for each source tensor."
)
@options.max_memory
@options.revision
@options.trust_remote_code
def verify_command(**given: Any) -> None:
    """Audit a folder. Exits with 1 on any finding."""
    with progress_bars() as progress:
        result = mlxq.verify(progress=progress, **given)
    for check in result.checks:
        click.echo(f"ok    {check}")
    for finding in result.findings:
        say(f"FAIL  {finding}")
    if result.findings:
        raise click.ClickException(
            printable(f"{given['folder']} is not sound. Quantize or download it again.")
        )
