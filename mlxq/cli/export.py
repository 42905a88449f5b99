"""`mlxq export` and `mlxq inspect`."""

import json
from typing import Any

import click

import mlxq
from mlxq.cli import options
from mlxq.cli.help import Command
from mlxq.cli.terminal import progress_bars, table
from mlxq.environment import launch_rank
from mlxq.wording import size_text

_FINDINGS_SHOWN = 20


@click.command(
    "export", cls=Command, examples=("mlxq export ./my-model --format gptq --recipe 4bit -o my-gptq",)
)
@options.model()
@click.option(
    "--format",
    type=click.Choice(["gptq", "auto-round", "tq4_1s", "tq3_1s", "int8"], case_sensitive=False),
    required=True,
    help="The first two follow a recipe. The others have 5, 4 and 8 bits a weight.",
)
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to write.")
@options.recipe
@options.bits
@options.group_size
@click.option(
    "--vllm", is_flag=True, help="Change the recipe to what vLLM loads: symmetric, and q, k and v alike."
)
@options.measuring
@click.option(
    "--keep",
    metavar="PATTERN",
    multiple=True,
    help="In a TQ or int8 export, do not round these tensors, as in '*.gate.weight'.",
)
@click.option("--force", is_flag=True, help="Replace a model that is already in DIR.")
@options.source
def export_command(model: str | None, output: str, **settings: Any) -> None:
    """Write MODEL, a folder or a Hub id, in another tool's format.

    gptq and auto-round are for transformers and vLLM. They are calibrated as `quantize` is, and after an
    interruption the same command goes on. The others take any architecture, or one safetensors file.
    """
    with progress_bars() as progress:
        folder = mlxq.export(model, output, progress=progress, **settings)
    if launch_rank():  # rank 0 speaks for all
        return
    facts = mlxq.inspect(folder)
    click.echo(
        f"Wrote {folder}: {facts['tensors']:,} tensors in {size_text(facts['bytes'])}, "
        f"{facts['bits_per_weight']:.2f} bits a weight."
    )


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    text = f"{value:,}" if type(value) is int else str(value)
    # Names come from other people's files, and must not steer the terminal.
    return text if text.isprintable() else ascii(text)


@click.command("inspect")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every finding.")
@options.revision
def inspect_command(path: str, as_json: bool, revision: str | None) -> None:
    """Say what a recipe, report, checkpoint or manifest holds.

    PATH is a file, a folder or a Hub id. Anything inconsistent in it is listed last.
    """
    facts = mlxq.inspect(path, revision=revision)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    findings, widths = facts.pop("findings"), facts.pop("widths", None)
    click.echo(table([(key.replace("_", " "), _text(v)) for key, v in facts.items() if v is not None]))
    if widths:
        rows = [(_text(label), *map(_text, sums.values())) for label, sums in widths.items()]
        click.echo("\n" + table([("width", "tensors", "parameters", "bytes"), *rows], right=(1, 2, 3)))
    click.echo("\nInconsistent:" if findings else "\nNothing is inconsistent.")
    for finding in findings[:_FINDINGS_SHOWN]:
        click.echo(f"- {_text(finding)}")
    if len(findings) > _FINDINGS_SHOWN:
        click.echo(f"- and {len(findings) - _FINDINGS_SHOWN:,} more, which --json lists")
