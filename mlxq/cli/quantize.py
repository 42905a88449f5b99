"""`mlxq quantize`."""

from collections import Counter
from typing import Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import progress_bars
from mlxq.environment import launch_rank
from mlxq.wording import size_text

_EXAMPLES = (
    "mlxq quantize --recipe 2bit-moe.json",
    "mlxq quantize Qwen/Qwen3-30B-A3B --fit 24GB -o qwen",
    "mlxq quantize ./my-model --bits 4 --calibration chats.jsonl",
)


@click.command("quantize", cls=Command, examples=_EXAMPLES)
@options.sizes
@options.model()
@click.option("--output", "-o", default="mlx_model", metavar="DIR", help="The folder to write.")
@options.rounding
@click.option("--force", is_flag=True, help="Replace a finished folder, once its successor is complete.")
@click.option("--upload-repo", metavar="ID", help="Publish the result to this Hub repo.")
@options.source
def quantize_command(output: str, **given: Any) -> None:
    """Quantize MODEL, a folder or a Hub id, into a folder that stock mlx-lm loads.

    Without MODEL, the recipe's $model is used. With --fit or a target, the recipe is searched for
    first. After an interruption, the same command goes on.
    """
    with progress_bars() as progress:
        report = mlxq.quantize(output=output, progress=progress, **given)
    if launch_rank():  # rank 0 speaks for all
        return
    modules = report["modules"].values()
    solvers = ", ".join(f"{n} {solver}" for solver, n in Counter(m["solver"] for m in modules).most_common())
    click.echo(f"{output}: {size_text(report['bytes'])}, {report['bits_per_weight']:.3f} bits a weight.")
    click.echo(
        f"{len(modules)} modules quantized ({solvers or 'none'}), "
        f"{sum(m['lossless'] for m in modules)} of them lossless; {len(report['kept'])} kept as they were."
    )
    if quality := report.get("quality"):
        plain = "" if quality["plain_kl"] is None else f" (plain rounding: {quality['plain_kl']:g})"
        click.echo(
            f"On {quality['tokens']:,} held-out tokens: KL {quality['kl']:g} from the source{plain}, "
            f"and the same top token {quality['top1']:.0%} of the time."
        )
