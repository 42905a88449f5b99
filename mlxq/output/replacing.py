"""Whether an output folder may be replaced. A file that is not part of its model is never deleted."""

import filecmp
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.output.report import REPORT, read_report
from mlxq.source.readers.contents import float_config
from mlxq.source.readers.exports.folder import find_manifest
from mlxq.source.tensors import INDEX, read_index, read_json
from mlxq.wording import argument

_WRITTEN_BESIDE = {
    *(REPORT, "README.md", "mlxq-bits.png", "mlxq-eval.json", "mlxq-eval.png"),
    *("mlxq-ladder.json", "mlxq-ladder.png"),
}
"""What mlxq writes into a folder without listing it in the report."""

_FROM_EVAL = ("mlxq-eval.json", "mlxq-eval.png")

_STANDARD = {
    *("config.json", "generation_config.json", INDEX, "model.safetensors", "README.md"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json"),
    *("mlxq-recipe.json", "mlxq-export.json", "mlxq-exact.safetensors"),
}
"""The names that stand for a model's own files in a folder with no report."""


def is_model_file(name: str) -> bool:
    return name in _STANDARD or name in _WRITTEN_BESIDE


def _files(folder: Path, prefix: str = "") -> Iterator[str]:
    """Every file at any depth, but for what the system and the Hub client leave behind."""
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if path.name.startswith("._") or path.name in (".DS_Store", "__pycache__"):
            continue
        if name in (".gitattributes", ".cache/huggingface"):
            continue
        yield from _files(path, f"{name}/") if path.is_dir() and not path.is_symlink() else [name]


def _foreign(output: Path, names: list[str], source: Path, belongs: Callable[[str], bool]) -> list[str]:
    """Those of `names` that are not part of the model in `output`."""
    with suppress(MlxqError):
        listed = {*read_report(output)["files"], *_WRITTEN_BESIDE}
        return [name for name in names if name not in listed]
    listed = set()
    with suppress(MlxqError):
        listed = set((read_index(output) or {}).values())
    own = {name for name in names if name in listed or is_model_file(name) or belongs(name)}
    if not any(name.endswith((".safetensors", ".quant", ".bin")) for name in own):
        return names

    def is_copy(name: str) -> bool:
        return all((f / name).is_file() for f in (source, output)) and filecmp.cmp(
            source / name, output / name, shallow=False
        )

    return [name for name in names if name not in own and not is_copy(name)]


def _is_quantized(output: Path, names: list[str]) -> bool:
    """Whether the model in `output` was made from another, and so can be made again."""
    if any(name.startswith("mlxq-") and name not in _FROM_EVAL for name in names) or find_manifest(
        output, names
    ):
        return True
    with suppress(MlxqError):
        config = read_json(output / "config.json")
        return float_config(config) != config
    return False


def _holds(output: Path, source: Path) -> bool:
    """Whether the source, or a file that it links to, lies in `output`. Letter case may not count."""
    places = {source.resolve(), *(path.resolve().parent for path in source.iterdir() if path.is_symlink())}
    folders = {folder for place in places for folder in (place, *place.parents)}
    return any(folder.exists() and folder.samefile(output) for folder in folders)


def check_replaceable(
    output: Path, source: Path, force: bool, belongs: Callable[[str], bool] = is_model_file
) -> None:
    """Stop unless `output` is free, or holds just a model that the user has asked to replace.

    A model's files are those that its report lists. In a folder with no report they are those that the index
    lists, those of standard names, copies of the source's, and those that `belongs` accepts.
    """
    if not os.path.exists(output):
        return
    another = f"another {argument('output')}"
    if not output.is_dir():
        raise MlxqError(f"The output {output} is a file. Give a folder as {argument('output')}.")
    if _holds(output, source):
        raise MlxqError(f"The output {output} holds the source. Choose {another}.")
    if output.is_mount() or output.samefile(Path.cwd()):
        raise MlxqError(
            f"{output} is a mount point or the working folder. "
            f"Give a folder inside it as {argument('output')}."
        )
    try:
        names = list(_files(output))
        foreign = _foreign(output, names, source, belongs)
    except OSError as error:
        raise MlxqError(f"Cannot read {error.filename}: {error.strerror}. Choose {another}.") from error
    if foreign:
        more = f" and {len(foreign) - 5} more" if len(foreign) > 5 else ""
        raise MlxqError(
            f"{output} holds files that are not a model's ({', '.join(foreign[:5])}{more}), "
            f"so it is never replaced. Move them, or choose {another}."
        )
    if names and not _is_quantized(output, names):
        raise MlxqError(
            f"{output} holds an unquantized model that mlxq did not write, so it is never replaced. "
            f"Choose {another}."
        )
    if names and not force:
        raise MlxqError(
            f"{output} already holds a model. Pass {argument('force', True)} to replace it, "
            f"or choose {another}."
        )
