"""`mlxq ladder`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import progress_bars, table
from mlxq.wording import size_text

if TYPE_CHECKING:
    from mlxq.pipeline.family import Rung


def _show(rungs: Sequence["Rung"]) -> None:
    rows = [["folder", "size", "bits/weight", "KL", "std. error", "top-1", "KL, plain rounding", ""]]
    for rung in rungs:
        sizes = size_text(rung.nbytes), f"{rung.bits_per_weight:.3f}"
        figures = f"{rung.kl:.4f}", f"{rung.kl_stderr:.4f}", f"{rung.top1:.1%}", f"{rung.plain_kl:.4f}"
        rows.append([str(rung.folder), *sizes, *figures, rung.url or ""])
    if rungs:
        click.echo(table(rows, right=range(1, 7)))


@click.command(
    "ladder", cls=Command, examples=("mlxq ladder Qwen/Qwen3-30B-A3B --fit 24GB,32GB,64GB -o qwen",)
)
@options.model()
@options.size_option(
    "--target-bits", metavar="B,...", multiple=True, help="Bits a weight, such as 3.5,4.5,6."
)
@options.size_option("--fit", metavar="MEMORY,...", multiple=True, help="Macs to fit, such as 16GB,32GB.")
@options.context
@options.max_read
@options.size_option(
    "--target-size", metavar="SIZE,...", multiple=True, help="Sizes of weights, such as 8GB,12GB."
)
@options.base
@options.text_only
@click.option("--output", "-o", default="mlx_models", metavar="DIR", help="Where each size gets a folder.")
@options.rounding
@click.option("--text", metavar="TEXT", multiple=True, help="What to score on, as for `mlxq eval`.")
@click.option("--windows", type=click.IntRange(1), default=8, help="Windows of 512 tokens to score.")
@click.option("--force", is_flag=True, help="Replace folders that were made another way.")
@click.option("--upload-to", metavar="ORG", help="Publish each folder as ORG/its name.")
@click.option("--private", is_flag=True, help="With --upload-to, create the repos as private ones.")
@options.source
def ladder_command(**given: Any) -> None:
    """Make several sizes of MODEL from one measurement, score them, and list them in each one's card.

    A size or an upload that fails stops no other. After a failure or an interruption, the same command
    goes on.
    """
    from mlxq.pipeline.ladder import LadderError

    try:
        with progress_bars() as progress:
            _show(mlxq.ladder(progress=progress, **given) or ())  # under mlx.launch, only rank 0 has rungs
    except LadderError as error:
        _show(error.rungs)
        raise
