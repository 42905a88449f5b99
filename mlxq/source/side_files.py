"""The files that go with a model's weights: tokenizer, templates, processor, code and licence.

Anything else in a model's folder may be private, and so may the paths that its settings hold.
"""

import ast
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlxq.errors import MlxqError
from mlxq.source.tensors import read_json

TEMPLATE_FOLDER = "additional_chat_templates"

_SETTINGS = re.compile(
    r"config\.json|(tokenizer|generation|audio_tokenizer|((video|image|audio)_)?(pre)?processor)_config\.json"
)
_TOKENIZER = re.compile(
    r"(tokenizer(\.\d[\d.]*)?|special_tokens_map|added_tokens|vocab|tekken|normalizer|chat_template)\.json"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\d\w*)?|[\w-]+\.tiktoken"
    rf"|vocab\.(txt|bpe)|merges\.txt|chat_template\.jinja|{TEMPLATE_FOLDER}/[\w.-]+\.jinja"
)
_TERMS = r"model|code|weights|adapter|agreement|apache|mit|bsd|cc|by|nc|sa|third|party|llama\d*|gemma|\d+"
_LICENCE = re.compile(
    rf"(({_TERMS})[-_. ])*(licen[cs]es?|notices?|copying|use_policy)([-_. ]({_TERMS}))*(\.(txt|md|rst|pdf))?"
)
_LOCAL_PATH = re.compile(r"(file://|~[/\\]|\.\.?[/\\]|/[^/\s]+/|[A-Za-z]:[/\\]|\\\\\w)[^\n{}<>]*")
_PATH_KEY = re.compile(r"(path|file|dir|folder)s?$")
_TOKEN_KEY = re.compile(r"tokens?(_decoder)?$|template|stop")


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name.lower()))


def has_known_name(name: str) -> bool:
    """Whether loaders look for a side file at this path within a model's folder."""
    known = _SETTINGS.fullmatch(name) or _TOKENIZER.fullmatch(name) or is_licence(name)
    return bool(known) and name != "config.json"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _named_code(settings: Any) -> Iterator[str]:
    """The Python files that `model_file` and each `auto_map` name. `repo--module.Class` is another repo's."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key == "model_file":
            yield from _strings(value)
        elif key == "auto_map":
            yield from (f"{name.rpartition('--')[2].partition('.')[0]}.py" for name in _strings(value))
        else:
            yield from _named_code(value)


def _needed_by(code: Path) -> Iterator[str]:
    """The neighbours that a Python file imports, and those that a tokenizer names as its vocabulary."""
    for node in ast.walk(ast.parse(code.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield f"{node.module}.py"
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{alias.name}.py" for alias in node.names)
        elif isinstance(node, ast.Assign) and "vocab_files_names" in ast.unparse(node.targets[0]).lower():
            constants = (part.value for part in ast.walk(node.value) if isinstance(part, ast.Constant))
            yield from (name for name in constants if isinstance(name, str))


def named_files(folder: Path) -> set[str]:
    """The files that the folder's settings name as code, with what those need. Some may not exist."""
    waiting, found = list[str](), set[str]()
    for file in folder.glob("*config.json"):
        with suppress(MlxqError):  # whatever reads it later says what is wrong
            waiting += _named_code(read_json(file)) if _SETTINGS.fullmatch(file.name) else ()
    while waiting:
        if (name := waiting.pop()) not in found and Path(name).name == name and not name.startswith("."):
            found.add(name)
            with suppress(OSError, SyntaxError, ValueError):
                waiting += _needed_by(folder / name) if name.endswith(".py") else ()
    return found


def side_files(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATE_FOLDER}/*")]
    names, code = (
        [path.relative_to(folder).as_posix() for path in paths if path.is_file()],
        named_files(folder),
    )
    return sorted(name for name in names if has_known_name(name) or name in code)


def has_mark(path: Path) -> bool:
    """Whether this is a text file with a byte-order mark, or in UTF-16. Loaders read only plain UTF-8."""
    if path.suffix not in (".json", ".jinja", ".txt") or path.name.startswith(".") or not path.is_file():
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def copy_unmarked(source: Path, destination: Path) -> None:
    """Copy a file byte for byte, or as plain UTF-8 if it `has_mark`."""
    if has_mark(source):
        data = source.read_bytes()
        destination.write_bytes(data.decode(json.detect_encoding(data)).encode())
    else:
        shutil.copyfile(source, destination)


def _is_local_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_LOCAL_PATH.fullmatch(value))


def without_local_paths(value: Any) -> Any:
    """Settings with no path of their author's machine. A key that is for a path goes; others keep a name."""
    if isinstance(value, dict):
        return {
            key: item if _TOKEN_KEY.search(key) else without_local_paths(item)
            for key, item in value.items()
            if not (_PATH_KEY.search(key) and _is_local_path(item))
        }
    if isinstance(value, list):
        return list(map(without_local_paths, value))
    return re.split(r"[/\\]|--", value.rstrip("/\\"))[-1] if _is_local_path(value) else value


def cleaned_settings(file: Path) -> bytes | None:
    """A file of settings `without_local_paths`, or None if it is none or holds none."""
    if not _SETTINGS.fullmatch(file.name):
        return None
    given = read_json(file)
    before, after = (json.dumps(s, indent=2) for s in (given, without_local_paths(given)))
    return None if before == after else f"{after}\n".encode()


def copy_side_files(source: Path, destination: Path) -> None:
    for name in side_files(source):
        (destination / name).parent.mkdir(exist_ok=True)
        if cleaned := cleaned_settings(source / name):
            (destination / name).write_bytes(cleaned)
        else:
            copy_unmarked(source / name, destination / name)
