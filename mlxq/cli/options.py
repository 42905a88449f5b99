"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

Command = Callable[..., Any]

revision = click.option("--revision", metavar="REV", help="Branch, tag or commit of a Hub model.")
trust_remote_code = click.option(
    "--trust-remote-code", is_flag=True, help="Run code that comes with the model."
)
method = click.option(
    "--method",
    type=click.Choice(["rtn", "calibrated", "tuned"]),
    help="How weights are rounded. The default is the recipe's $method, else calibrated.",
)
calibration = click.option(
    "--calibration",
    metavar="TEXT|self",
    multiple=True,
    help="A file (text, JSONL, Parquet), folder or Hub data set to calibrate on, "
    "or `self` for text that the model writes. May be repeated.",
)
calibration_tokens = click.option(
    "--calibration-tokens", type=int, metavar="N", help="How many tokens to calibrate on."
)
max_memory = click.option(
    "--max-memory", metavar="SIZE", help="Memory that this command may use, such as 12GB."
)
target_bits = click.option("--target-bits", type=float, metavar="B", help="Bits a weight, all bytes counted.")
target_size = click.option(
    "--target-size", metavar="SIZE", help="Size of the weights, such as 12GB or 900MiB."
)


def model(default: str | None = None) -> Callable[[Command], Command]:
    """MODEL as an argument or as --model, passed on as `model`."""

    def decorate(command: Command) -> Command:
        @click.argument("model", required=False)
        @click.option("--model", "named", metavar="MODEL", help="The same as the argument MODEL.")
        @wraps(command)
        def merged(model: str | None, named: str | None, **options: Any) -> Any:
            if model and named and model != named:
                raise click.UsageError(f"Two models were given, {model} and {named}. Give one.")
            return command(model=model or named or default, **options)

        return merged

    return decorate
