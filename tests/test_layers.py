"""A part of the package imports only from the rows below its own."""

import ast
import subprocess
import sys
from pathlib import Path

import mlxq

ROWS = [
    {"cli"},
    {"api"},
    {"exporting"},
    {"pipeline"},
    {"searching"},
    {"methods"},
    {"evaluation"},
    {"server"},
    {"replies"},
    {"runtime"},
    {"output"},
    {"corpus"},
    {"walk"},
    {"source"},
    {"solvers"},
    {"recipe", "device"},
    {"upstream"},
    {"packing", "layout", "routing", "textfile", "disk", "environment", "arguments", "synonyms"},
    {"grid", "errors", "progress", "version", "wording"},
]
ROOT = Path(mlxq.__file__).parent


def imports():
    for file in ROOT.rglob("*.py"):
        part = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())) if not part.startswith("__") else ():
            if isinstance(node, ast.ImportFrom):
                yield part, node.module
            elif isinstance(node, ast.Import):
                yield from ((part, alias.name) for alias in node.names)


def test_imports_go_downwards():
    row = {part: i for i, parts in enumerate(ROWS) for part in parts}
    inner = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("mlxq.")}
    assert [(a, b) for a, b in inner if a != b and row[a] >= row[b]] == []


def test_only_the_command_line_uses_click():
    assert {part for part, name in imports() if name.split(".")[0] == "click"} == {"cli"}


def test_recipes_and_help_load_without_mlx():
    code = "import sys, mlxq.recipe, mlxq.cli; mlxq.cli.main(['-h'], standalone_mode=False)"
    code += "; print('mlx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith(
        "False\n"
    )


def test_every_public_name_exists():
    assert all(callable(getattr(mlxq, name)) for name in mlxq.__all__ if name != "__version__")
