"""`publish`."""

from typing import Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import progress_bars, table
from mlxq.progress import notice


@click.command("publish", cls=Command, examples=("mlxq publish mlx_model me/my-model-4bit",))
@click.argument("folder", metavar="DIR")
@click.argument("repo")
@click.option("--private", is_flag=True, help="Create the repo as a private one.")
@click.option("--public", is_flag=True, help="Publish openly, even if the source is private or gated.")
@click.option("--dry-run", is_flag=True, help="List what would be added and removed, and change nothing.")
@options.trust_remote_code
def publish_command(folder: str, repo: str, dry_run: bool, **given: Any) -> None:
    """Verify DIR, then upload it to the Hub as REPO (owner/name).

    After an interruption, the same command goes on with the weights that have not arrived.
    """
    with progress_bars() as progress:
        result = mlxq.publish(folder, repo, dry_run=dry_run, progress=progress, **given)
    if dry_run:
        added = [("add", name, f"{size:,} bytes") for name, size in result.added.items()]
        click.echo(table([*added, *(("remove", name, "") for name in result.removed)], right=[2]))
        notice(f"This was a dry run: {repo} has not changed.")
        return
    if result.removed:
        notice(f"Removed from {repo}: {', '.join(result.removed)}.")
    click.echo(result.url)
