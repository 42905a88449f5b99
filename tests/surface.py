"""The public surface of whichever mlxq is imported, as plain data.

Run with the first release on the path, this file writes `tests/released`:

    git worktree add ../first 13392fa && PYTHONPATH=../first:../first/tests python -P tests/surface.py
"""

import inspect
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import click

import mlxq
from mlxq.cli import main

RELEASED = Path(__file__).with_name("released")
EXPORTS = ("int8", "tq4_1s", "tq3_1s")
RECIPE = {"*": 4, "@embedding": 8, "@mlp": {"bits": 3, "symmetric": True}, "*.v_proj": 16}
SETTINGS = {"max_tokens": 2, "temp": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
SETTINGS |= {"seed": 0, "kv_bits": None, "kv_group_size": 32, "quantized_kv_start": 0, "max_kv_size": 64}
SETTINGS |= {"prefill_step_size": 16}


def _plain(value):
    return repr(value) if value is None or isinstance(value, str | int | float | tuple) else "a default"


def arguments(function):
    """By name: the position, or None for a keyword, and the default."""
    return {
        p.name: [
            i if p.kind is p.POSITIONAL_OR_KEYWORD else None,
            "required" if p.default is p.empty else _plain(p.default),
        ]
        for i, p in enumerate(inspect.signature(function).parameters.values())
        if p.kind is not p.VAR_KEYWORD
    }


def functions():
    named = {name: getattr(mlxq, name) for name in mlxq.__all__}
    return {name: arguments(value) for name, value in named.items() if inspect.isfunction(value)}


def commands():
    """By command and flag, or position of an argument: how it is given."""
    found = {}
    for name in main.list_commands(None):
        parameters = main.get_command(None, name).params
        positional = [p for p in parameters if isinstance(p, click.Argument)]
        found[name] = {
            flag: {
                "takes_value": not getattr(p, "is_flag", False),
                "repeats": p.multiple or p.nargs == -1,
                "required": p.required,
                "choices": list(getattr(p.type, "choices", ())),
            }
            for p in parameters
            for flag in (
                [f"argument {positional.index(p)}"] if p in positional else p.opts + p.secondary_opts
            )
        }
    return found


def _members(value, path):
    """The expression of every attribute, key and method that `value` offers, at any depth."""
    yield path
    if inspect.ismethod(value):
        yield from (f"{path}({name}, position {how[0]})" for name, how in arguments(value).items())
    elif isinstance(value, Mapping):
        for key, item in value.items():
            is_field = isinstance(key, str) and key.isidentifier()
            yield from _members(item, f"{path}[{key!r}]" if is_field else f"{path}[]")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _members(item, f"{path}[]")
    elif type(value).__module__.startswith("mlxq"):
        for name in dir(value):
            if not name.startswith("_"):
                yield from _members(getattr(value, name), f"{path}.{name}")


def results(source, output):
    """The members of what the functions return. This quantizes `source` into `output`."""
    plan = mlxq.plan(source, RECIPE)
    returned = {
        "plan": plan,
        "plan.to_json()": plan.to_json(),
        "quantize": mlxq.quantize(source, RECIPE, output, calibration_tokens=64),
        "search": mlxq.search(source, target_bits=6, method="rtn", calibration_tokens=64),
        "verify": mlxq.verify(output),
        "evaluate": mlxq.evaluate(output, source, windows=1, save=True),
        "inspect": mlxq.inspect(output),
        "generate": mlxq.generate(output, "hi", **SETTINGS),
        "chat": mlxq.chat(output, system_prompt="Be brief.", **SETTINGS),
    }
    # The keys of a searched recipe are a result, not an interface.
    members = {member for name, value in returned.items() for member in _members(value, name)}
    return sorted(member for member in members if not member.startswith("search.recipe["))


def record():
    from models import make_model

    RELEASED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
        }
        source = make_model(root / "source", num_hidden_layers=1, tie_word_embeddings=True, **sizes)
        surface = {
            "names": mlxq.__all__,
            "recipes": {key: json.loads(text) for key, text in mlxq.recipes().items()},
            "functions": functions(),
            "commands": commands(),
            "results": results(source, root / "quantized"),
        }
        for layout in EXPORTS:
            mlxq.export(source, root / layout, format=layout)
        mlxq.quantize(
            source, RECIPE | {"$tuning": {"iters": 2}}, root / "tuned", method="tuned", calibration_tokens=128
        )
        mlxq.search(
            source,
            root / "searched.json",
            target_bits=6,
            report=root / "saliency.json",
            calibration_tokens=64,
        )
        (root / "text.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(24)))
        folders = [root / folder for folder in ("quantized", "tuned", *EXPORTS)]
        surface["kl"] = {e["folder"]: e["kl"] for e in mlxq.evaluate(folders, source, text=root / "text.txt")}
        surface["bytes"] = {
            key: mlxq.plan(source, root / key).nbytes for key in ("searched.json", "saliency.json")
        }
        shutil.make_archive(RELEASED / "outputs", "xztar", root, owner="root", group="root")
    lines = (f" {json.dumps(key)}: " + _lines(value) for key, value in surface.items())
    (RELEASED / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _lines(value):
    """JSON with one line for each item of `value`."""
    if isinstance(value, list):
        return json.dumps(value, indent=2)
    return "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n }"


if __name__ == "__main__":
    record()
