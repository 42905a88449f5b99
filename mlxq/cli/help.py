"""A command whose help has sections and examples, and which knows mlx-lm's spelling of its flags."""

from collections import defaultdict
from typing import Any

import click

_FROM_MLX_LM = {
    "--hf-path": ("model", "give the model as the first argument, or as --model"),
    "--mlx-path": ("output", "give the folder to write as --output"),
    "-q": ("bits", "give --bits 4, or another width"),
    "--quantize": ("bits", "give --bits 4, or another width"),
    "--q-mode": ("recipe", 'give --recipe mxfp4, or a recipe with a "mode"'),
    "--quant-predicate": ("recipe", "give --recipe, or --target-bits to search for a mix"),
}
"""By flag of `mlx_lm.convert`: the parameter that does its job here, and what to type."""


class Option(click.Option):
    """An option that `--help` lists under the heading `section`."""

    def __init__(self, *names: Any, section: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.section = section


class Command(click.Command):
    def __init__(self, *arguments: Any, examples: tuple[str, ...] = (), **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = examples

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            parameter, advice = _FROM_MLX_LM.get(error.option_name, (None, None))
            if parameter not in {own.name for own in self.params}:
                raise
            raise click.UsageError(f"{error.option_name} is mlx-lm's flag. In mlxq, {advice}.", ctx) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "section", "Other options")].append(record)
        sections["Other options" if len(sections) > 1 else "Options"] = sections.pop("Other options")
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.examples:
            with formatter.section("Examples"):
                formatter.write("".join(f"  {example}\n" for example in self.examples))
