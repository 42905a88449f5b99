"""`mlxq eval`."""

import json
from typing import Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.terminal import progress_bars, size_text, table


@click.command("eval")
@click.argument("folders", metavar="DIR...", nargs=-1)
@click.option("--source", metavar="MODEL", help="The original. The default is the Hub model in DIR's report.")
@click.option("--text", metavar="FILE", multiple=True, help="Text or JSONL to score on. May be repeated.")
@click.option("--windows", type=click.IntRange(1), default=8, help="Windows of 512 tokens to score.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--save", is_flag=True, help="Put the figures into each folder and its card.")
@click.option("--plot", metavar="FILE", help="Draw KL against size, as PNG, SVG or PDF.")
@options.revision
@options.trust_remote_code
def eval_command(folders: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Measure KL, top-1 agreement and perplexity of MLX folders against their source."""
    with progress_bars() as progress:
        results = mlxq.evaluate(folders or "mlx_model", progress=progress, **given)
    if as_json:
        click.echo(json.dumps(results, indent=1))
        return
    routed = results[0]["router_agreement"] is not None
    rows = [
        ["folder", "size", "bits/weight", "KL", "std. error", "99%", "top-1", "perplexity"]
        + ["routers"] * routed
    ]
    for r in results:
        kl = (f"{value:.4f}" for value in (r["kl"], r["kl_stderr"], r["kl_p99"]))
        row = [r["folder"], size_text(r["bytes"]), f"{r['bits_per_weight']:.3f}", *kl, f"{r['top1']:.1%}"]
        rows.append([*row, f"{r['perplexity']:.2f}"] + ([f"{r['router_agreement']:.1%}"] if routed else []))
    click.echo(table(rows, right=range(1, len(rows[0]))))
    tokens, perplexity = results[0]["tokens"], results[0]["source_perplexity"]
    click.echo(f"\n{tokens:,} tokens; the source's perplexity is {perplexity:.2f}.")
