"""Messages name arguments in Python and flags on the command line."""

import pytest
from click.testing import CliRunner

import mlxq
from mlxq.cli import main
from mlxq.wording import argument, command, command_line


def test_one_fault_in_both_spellings():
    failed = CliRunner().invoke(main, ["generate", "any", "-p", "hi", "--max-tokens", "0"])
    assert "--max-tokens cannot be 0" in failed.stderr
    with pytest.raises(mlxq.MlxqError, match="`max_tokens` cannot be 0"):
        mlxq.generate("any", "hi", max_tokens=0)


def test_values_are_quoted_as_they_would_be_typed():
    def spelled():
        return [argument("keep", "*.w 1"), argument("force", True), command("evaluate", save=True, windows=2)]

    assert spelled() == ['keep="*.w 1"', "force=True", "`mlxq.evaluate(..., save=True, windows=2)`"]
    with command_line():
        assert spelled() == ["--keep '*.w 1'", "--force", "`mlxq eval --save --windows 2`"]
