"""Options that several commands share."""

from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import click

from mlxq.cli.help import Option
from mlxq.recipe import METHODS

Callback = Callable[..., Any]

size_option = partial(click.option, cls=Option, section="Size")
_rounding = partial(click.option, cls=Option, section="Rounding")
_source = partial(click.option, cls=Option, section="Source")

revision = _source("--revision", metavar="REV", help="Branch, tag or commit of a Hub model.")
trust_remote_code = _source("--trust-remote-code", is_flag=True, help="Run code that comes with the model.")
method = _rounding(
    "--method",
    type=click.Choice(METHODS),
    help="How weights are rounded. The default is the recipe's $method, else auto with a target "
    "and calibrated without.",
)
calibration = _rounding(
    "--calibration",
    metavar="TEXT|self",
    multiple=True,
    help="A file (text, JSONL, Parquet, image), folder or Hub data set to calibrate on, "
    "or `self` for text that the model writes. May be repeated.",
)
calibration_tokens = _rounding(
    "--calibration-tokens", type=int, metavar="N", help="How many tokens to calibrate on."
)
max_memory = click.option(
    "--max-memory", metavar="SIZE", help="Memory that this command may use, such as 12GB."
)
target_bits = size_option("--target-bits", type=float, metavar="B", help="Bits a weight, all bytes counted.")
target_size = size_option(
    "--target-size", metavar="SIZE", help="Size of the weights, such as 12GB or 900MiB."
)
fit = size_option(
    "--fit", metavar="MEMORY|here", help="The best model that runs on a Mac with this memory, such as 24GB."
)
context = size_option(
    "--context", type=int, metavar="N", help="With --fit, the tokens to leave room for. The default is 8192."
)
max_read = size_option(
    "--max-read",
    metavar="SIZE",
    help="With --fit, let experts stay on disk, and read at most this much for a token, such as 500MB.",
)
gpu_memory = size_option(
    "--gpu-memory",
    metavar="SIZE",
    help="With --fit, what the GPU may hold, if iogpu.wired_limit_mb is raised.",
)
recipe = size_option(
    "--recipe", "-r", metavar="FILE|NAME", help="A recipe file, or a name from `mlxq recipes`."
)
base = size_option(
    "--recipe", "-r", metavar="BASE", help="A recipe whose rules pin the modules that they name."
)
bits = size_option(
    "--bits", "--q-bits", type=int, metavar="N", help="The bundled recipe of 2, 3, 4, 5, 6 or 8 bits."
)
group_size = size_option(
    "--group-size",
    "--q-group-size",
    type=int,
    metavar="N",
    help="32, 64 or 128, where the recipe names no group size.",
)
distil_tokens = _rounding(
    "--distil-tokens", type=int, metavar="N", help="How many tokens a distillation trains on."
)
train_routers = _rounding(
    "--train-routers",
    is_flag=True,
    help="In a distillation, also train the routers that the recipe keeps at 16 bits.",
)
text_only = _source("--text-only", is_flag=True, help="Leave out vision and audio towers and MTP heads.")


def _together(*options: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


targets = _together(fit, context, max_read, gpu_memory, target_bits, target_size, text_only)
sizes = _together(recipe, bits, group_size, targets)
measuring = _together(method, calibration, calibration_tokens, max_memory)
rounding = _together(measuring, distil_tokens, train_routers)
source = _together(revision, trust_remote_code)


def model(default: str | None = None) -> Callable[[Callback], Callback]:
    """MODEL as an argument or as --model, passed on as `model`."""

    def decorate(command: Callback) -> Callback:
        @click.argument("model", required=False)
        @_source("--model", "named", metavar="MODEL", help="The same as the argument MODEL.")
        @wraps(command)
        def merged(model: str | None, named: str | None, **options: Any) -> Any:
            if model and named and model != named:
                raise click.UsageError(f"Two models were given, {model} and {named}. Give one.")
            return command(model=model or named or default, **options)

        return merged

    return decorate
