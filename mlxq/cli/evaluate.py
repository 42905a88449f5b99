"""`mlxq eval`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import progress_bars, table
from mlxq.output.card.quality import position_rows, task_rows
from mlxq.wording import size_text


def _overall(results: Sequence[Mapping[str, Any]]) -> str:
    routed = results[0]["router_agreement"] is not None
    rows = [
        ["folder", "size", "bits/weight", "KL", "std. error", "99%", "top-1", "perplexity"]
        + ["routers"] * routed
    ]
    for r in results:
        kl = (f"{value:.4f}" for value in (r["kl"], r["kl_stderr"], r["kl_p99"]))
        row = [r["folder"], size_text(r["bytes"]), f"{r['bits_per_weight']:.3f}", *kl, f"{r['top1']:.1%}"]
        rows.append([*row, f"{r['perplexity']:.2f}"] + ([f"{r['router_agreement']:.1%}"] if routed else []))
    return table(rows, right=range(1, len(rows[0])))


@click.command("eval", cls=Command, examples=("mlxq eval mlx_model --save",))
@click.argument("folders", metavar="DIR...", nargs=-1)
@click.option("--source", metavar="MODEL", help="The original. The default is the Hub model in DIR's report.")
@click.option(
    "--text",
    metavar="TEXT",
    multiple=True,
    help="A file, folder or Hub data set to score on. May be repeated.",
)
@click.option("--windows", type=click.IntRange(1), default=8, help="How many windows of text to score.")
@click.option(
    "--context", type=int, metavar="N", help="Tokens a window, with KL by position. The default is 512."
)
@click.option(
    "--tasks",
    metavar="NAME,...",
    multiple=True,
    help="Tasks of lm-evaluation-harness, or their .yaml files. Needs the extra `tasks`.",
)
@click.option("--limit", type=int, metavar="N", help="Ask only the first N questions of each task.")
@click.option("--num-fewshot", type=int, metavar="N", help="Solved examples before each question.")
@click.option("--apply-chat-template", is_flag=True, help="Put each question through the chat template.")
@click.option("--include-path", metavar="DIR", help="A folder of task files, for --tasks to name.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--save", is_flag=True, help="Put the figures into each folder and its card.")
@click.option("--plot", metavar="FILE", help="Draw KL against size, as PNG, SVG, PDF, JPEG or WebP.")
@options.max_memory
@options.revision
@options.trust_remote_code
def eval_command(folders: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Measure KL, top-1 agreement, perplexity and task scores of MLX folders against their source."""
    with progress_bars() as progress:
        results = mlxq.evaluate(folders or "mlx_model", progress=progress, **given)
    if as_json:
        click.echo(json.dumps(results, indent=1))
        return
    first, names = results[0], [result["folder"] for result in results]
    click.echo(_overall(results))
    click.echo(f"\n{first['tokens']:,} tokens; the source's perplexity is {first['source_perplexity']:.2f}.")
    if first["kl_by_position"]:
        rows = [["KL at position", *names], *position_rows(results)]
        click.echo("\n" + table(rows, right=range(1, len(rows[0]))))
    if first["tasks"]:
        rows = [["task", "metric", "shots", "questions", "source", *names], *task_rows(results)]
        click.echo("\n" + table(rows, right=range(2, len(rows[0]))))
