"""`mlxq search`."""

from typing import Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.plan import show_map
from mlxq.cli.terminal import progress_bars, table
from mlxq.environment import launch_rank
from mlxq.wording import size_text


@click.command(
    "search", cls=Command, examples=("mlxq search Qwen/Qwen3-30B-A3B --target-size 12GB -o qwen.json",)
)
@options.model()
@options.targets
@options.base
@click.option("--output", "-o", required=True, metavar="RECIPE", help="The recipe file to write.")
@click.option("--report", metavar="FILE", help="Also write each module's saliency and bits.")
@options.measuring
@click.option(
    "--split-gate-up", is_flag=True, help="Let gate and up projections differ. Some loaders fuse them."
)
@options.source
def search_command(**given: Any) -> None:
    """Write the recipe for MODEL that loses least within a target size, or on a machine."""
    with progress_bars() as progress:
        found = mlxq.search(progress=progress, **given)
    if launch_rank():  # rank 0 speaks for all
        return
    show_map(found.plan)
    if found.fit:
        click.echo(found.fit)
    if not found.neighbours:
        click.echo(f"That fits without a search, and is in {given['output']}.")
        return
    rows = [["size", "bits/weight", "predicted KL", ""]]
    for nbytes, kl in found.neighbours:
        chosen = given["output"] if nbytes == found.plan.nbytes else ""
        rows.append([size_text(nbytes), f"{8 * nbytes / found.plan.layout.size:.3f}", f"{kl:.4f}", chosen])
    click.echo("\n" + table(rows, right=(0, 1, 2)))
