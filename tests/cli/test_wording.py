"""Messages name arguments in Python and flags on the command line."""

import ast
import json
import pickle
import re

import pytest
from click.testing import CliRunner
from models import make_model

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


def test_results_show_as_one_line_and_stay_whole(tmp_path):
    source, out = make_model(tmp_path / "source"), tmp_path / "out"
    report = mlxq.quantize(source, "4bit", out, method="rtn")
    results = [report, mlxq.plan(source, "4bit"), mlxq.verify(out), mlxq.inspect(out), mlxq.recipes()]
    assert [result for result in results if not re.fullmatch("<.{10,200}>", repr(result))] == []
    stored = json.loads((out / "mlxq-report.json").read_text())
    assert pickle.loads(pickle.dumps(report)) == json.loads(json.dumps(report)) == stored
    assert ast.literal_eval(str(report)) == stored
