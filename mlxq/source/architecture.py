"""Models and tokenizers built by mlx-lm."""

import copy
import glob
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxq.device import after_reads
from mlxq.disk import scratch_folder
from mlxq.source.chat_format import format_stops, template_settings
from mlxq.source.facts import Config, text_config
from mlxq.upstream.lm import decode_floats, encode_floats, model_classes, wrapped_tokenizer
from mlxq.wording import summary

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils as mlx_lm_utils

from mlxq.errors import MlxqError
from mlxq.source.side_files import copy_unmarked, has_mark, side_files
from mlxq.source.tensors import read_json, refuse_pointer
from mlxq.upstream import vlm
from mlxq.wording import argument, command


def generation_config(folder: Path) -> Config:
    return read_json(file) if (file := folder / "generation_config.json").exists() else {}


def read_config(folder: Path) -> Config:
    """config.json, with the stop tokens that transformers would use in the place where mlx-lm looks."""
    config = decode_floats(read_json(folder / "config.json"))
    sections = generation_config(folder), config, text_config(config)
    stops = [found for section in sections if (found := section.get("eos_token_id")) not in (None, [])]
    return config | {"eos_token_id": stops[0]} if stops else config


def config_text(config: Config) -> str:
    return json.dumps(encode_floats(dict(sorted(config.items()))), indent=4) + "\n"


@contextmanager
def _no_bytecode() -> Iterator[None]:
    """Keep Python from leaving a __pycache__ in a model's folder."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _require_trust(folder: Path, config: Config, trust_remote_code: bool) -> None:
    name = config.get("model_file")
    if name is None:
        return
    if not isinstance(name, str) or Path(name).name != name or not (folder / name).is_file():
        raise MlxqError(
            f"{folder / 'config.json'}: model_file {name!r} is not a file of that folder. Fix it."
        )
    if not trust_remote_code:
        raise MlxqError(
            f"This model runs its own code, {folder / name}. Read it, "
            f"then pass {argument('trust_remote_code', True)}."
        )


def _classes(folder: Path, config: Config) -> tuple[Any, Any]:
    if name := config.get("model_file"):
        try:
            spec = importlib.util.spec_from_file_location("custom_model", folder / name)
            assert spec and spec.loader
            code = importlib.util.module_from_spec(spec)
            with _no_bytecode():
                spec.loader.exec_module(code)
            return code.Model, code.ModelArgs
        except Exception as error:
            raise MlxqError(
                f"{folder / name} does not define Model and ModelArgs: {summary(error)}"
            ) from error
    if not isinstance(config.get("model_type"), str):
        raise MlxqError(f"{folder / 'config.json'} has no model_type. Fix it or download it again.")
    try:
        return model_classes(config)
    except SystemExit as error:
        raise MlxqError(
            f"mlx-lm needs another package to run {config['model_type']!r}, and has printed which. "
            "Install it."
        ) from error
    except (ValueError, AttributeError) as error:
        if vlm.has_tower(config):
            vlm.require(f"mlx-lm does not know {config['model_type']!r}, so this model")
        if vlm.knows(config):
            return vlm.TextModel, vlm.TextArguments
        raise MlxqError(
            f"{folder / 'config.json'}: mlx-lm does not know the architecture {config['model_type']!r}. "
            f"Upgrade mlx-lm, or use {command('export')}, which needs no architecture."
        ) from error


def needs_vlm(config: Config) -> bool:
    """Whether mlx-lm lacks the architecture, so that only mlx-vlm can run it."""
    try:
        return not config.get("model_file") and not model_classes(config)
    except (ValueError, AttributeError, KeyError):
        return True


def module_name(model_type: str) -> str | None:
    """The module of mlx-lm that runs a model type, if there is one."""
    name = f"mlx_lm.models.{mlx_lm_utils.MODEL_REMAPPING.get(model_type, model_type)}"
    return name if "." not in model_type and importlib.util.find_spec(name) else None


@dataclass(frozen=True)
class Builder:
    """Makes a new model from a config. Its random weights are never computed."""

    folder: Path
    model_class: Any
    args_class: Any

    def __call__(self, config: Config) -> nn.Module:
        try:
            model = self.model_class(self.args_class.from_dict(copy.deepcopy(config)))
        except Exception as error:
            raise MlxqError(
                f"{self.folder / 'config.json'} does not describe a whole model that mlx-lm can build: "
                f"{summary(error)}. Fix it."
            ) from error
        model.eval()
        return model


def model_builder(folder: Path, config: Config, trust_remote_code: bool) -> Builder:
    _require_trust(folder, config, trust_remote_code)
    return Builder(folder, *_classes(folder, config))


def sanitize(model: nn.Module, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
    """What mlx-lm makes of a checkpoint's tensors. Give a new model: some `sanitize()` remove modules."""
    return model.sanitize(dict(tensors)) if hasattr(model, "sanitize") else dict(tensors)


@contextmanager
def _readable(folder: Path) -> Iterator[Path]:
    """The folder, or links to its files where mlx-lm would trip on a byte-order mark or glob the path."""
    marked = [name for name in os.listdir(folder) if has_mark(folder / name)]
    if not marked and not glob.has_magic(str(folder)):
        yield folder
        return
    with scratch_folder() as links:
        for name in os.listdir(folder):
            if name in marked:
                copy_unmarked(folder / name, Path(links, name))
            else:
                Path(links, name).symlink_to(folder.resolve() / name)
        yield Path(links)


def load_stock(
    folder: Path,
    trust_remote_code: bool = False,
    translated: Config | None = None,
    correct: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> nn.Module:
    """The folder as stock mlx-lm loads it, lazily; or the text model of an architecture of mlx-vlm's.

    `translated` overrides the folder's config, and `correct` changes the model before it gets its weights.
    """
    _require_trust(folder, config := translated or read_json(folder / "config.json"), trust_remote_code)
    options: Config = {"model_config": copy.deepcopy(translated)}
    if not config.get("model_file"):
        model_class, args_class = _classes(folder, config)
        options["get_model_classes"] = lambda config: (lambda args: correct(model_class(args)), args_class)
    try:
        with _no_bytecode(), _readable(folder) as path, after_reads():
            model, _ = mlx_lm_utils.load_model(path, True, trust_remote_code=trust_remote_code, **options)
        # Tables such as RoPE's are no parameters, so nothing else would evaluate them before the GPU waits.
        mx.eval([value for module in model.modules() for name, value in module.items() if name[0] == "_"])
        return model
    except Exception as error:
        raise MlxqError(f"mlx-lm cannot load {folder}: {summary(error)}") from error


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """mlx-lm's wrapper of the folder's tokenizer."""
    config = read_config(folder)
    for name in side_files(folder):
        refuse_pointer(folder / name)
    try:
        with _no_bytecode(), _readable(folder) as path:
            tokenizer = wrapped_tokenizer(
                path, config.get("eos_token_id"), template_settings(folder, config), trust_remote_code
            )
        # Without its files transformers may build an empty tokenizer rather than fail.
        if not tokenizer.encode("a test", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise MlxqError(
            f"Cannot load the tokenizer of {folder} ({summary(error, 200)}). Put the model's tokenizer files "
            f"there; one that runs its own code needs {argument('trust_remote_code', True)}."
        ) from error
    tokenizer.eos_token_ids |= format_stops(tokenizer)
    return tokenizer


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The model's repeated blocks by path, in order."""
    paths = {id(module): path for path, module in model.named_modules()}
    return {paths[id(block)]: block for block in getattr(model, "layers", ()) if id(block) in paths}
