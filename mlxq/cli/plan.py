"""`mlxq plan` and `mlxq recipes`."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import table
from mlxq.wording import printable, size_text

if TYPE_CHECKING:
    from mlxq.recipe import Plan


def show_map(plan: "Plan") -> None:
    """The bits of each module by layer, and the total."""
    from mlxq.output.card.bitmap import bit_map_text

    bits = {printable(row.module.path): row.grid.bits if row.grid else None for row in plan.rows}
    click.echo(bit_map_text(bits, color=sys.stdout.isatty()))
    click.echo(
        f"\nTotal: {size_text(plan.nbytes)} ({plan.nbytes:,} bytes), "
        f"{plan.bits_per_weight:.3f} bits a weight."
    )
    if not plan.settled:
        click.echo(
            "Each ? is decided by the weights; it is counted here at 8 bits or in the smallest groups."
        )


def _table(plan: "Plan") -> str:
    from mlxq.recipe import folded_rows

    rows = [["module", "count", "bits", "group", "", "bits/weight", "size", "rule"]]
    for row in folded_rows(plan):
        bits, group, flags = "as is", "", ""
        if grid := row.grid:
            bits, group = (
                "?" if row.open_bits else str(grid.bits),
                "?" if row.open_group else str(grid.group_size),
            )
            words = (
                [grid.mode] * (grid.mode != "affine")
                + ["symmetric"] * grid.symmetric
                + ["lossless"] * row.lossless
            )
            flags = " ".join(words)
        figures = f"{8 * row.nbytes / row.size:.2f}", size_text(row.nbytes)
        rows.append([row.path, str(row.count), bits, group, flags, *figures, row.rule or "none"])
    others = plan.layout.others
    rows.append(
        [
            "norms, biases and the like",
            str(len(others)),
            "as is",
            "",
            "",
            "",
            size_text(sum(t.nbytes for t in others)),
            "",
        ]
    )
    return table(rows, right=(1, 2, 3, 5, 6))


@click.command(
    "plan",
    cls=Command,
    examples=("mlxq plan Qwen/Qwen3-30B-A3B --fit 24GB", "mlxq plan --recipe 2bit-moe.json"),
)
@options.model()
@options.sizes
@options.rounding
@click.option("--json", "as_json", is_flag=True, help="Print every module as JSON.")
@click.option("--save", metavar="FILE", help="Write the plan as an mlxq recipe.")
@options.source
def plan_command(as_json: bool, **given: Any) -> None:
    """Show what each module of MODEL gets, by which rule, and the exact size. Downloads no weights."""
    plan = mlxq.plan(**given)
    if as_json:
        click.echo(json.dumps(plan.to_json(), indent=1))
    else:
        click.echo(_table(plan) + "\n")
        show_map(plan)
        if plan.fit:
            click.echo(plan.fit)
        click.echo(f"Making it on this machine takes {plan.estimate}.")


@click.command("recipes")
@click.argument("name", required=False)
def recipes_command(name: str | None) -> None:
    """List the bundled recipes, or print the one called NAME."""
    recipes = mlxq.recipes()
    if name is None:
        click.echo(table([[key, json.loads(text)["$description"]] for key, text in recipes.items()]))
    elif (text := recipes.get(name.removesuffix(".json"))) is None:
        raise mlxq.MlxqError(f"There is no bundled recipe {name!r}. Choose from {', '.join(recipes)}.")
    else:
        click.echo(text.rstrip())
