"""A PEFT adapter as a model: its base's files, with the adapter's tokenizer and tensors laid over them."""

import atexit
import json
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mlxq.disk import scratch_folder
from mlxq.errors import MlxqError
from mlxq.source.location import Location, locate
from mlxq.source.readers import lora
from mlxq.source.side_files import is_licence, side_files
from mlxq.source.tensors import read_json
from mlxq.source.terms import ADAPTER_CARD, CARD
from mlxq.wording import argument

_VOCABULARY = re.compile(r"tokenizer\.(json|model)|vocab\.|tekken\.json|\.tiktoken$")
_TOKENIZER = re.compile(r"token|vocab\.|merges\.txt|tekken\.json|chat_template")
_TRAINED_WITH = re.compile(rf"{_TOKENIZER.pattern}|processor|generation_config")
"""The side files that are taken from the adapter, where it has them."""

_UNTIL_EXIT = ExitStack()
atexit.register(_UNTIL_EXIT.close)


def _is_adapter(location: Location) -> bool:
    """A merged model may still have its adapter's files beside it."""
    others = (n for n in location.files if n.endswith(".safetensors") and "adapter" not in n)
    return lora.CONFIG in location.files and not any(others)


def _base_of(adapter: Location) -> Location:
    settings = read_json(path := adapter.folder / lora.CONFIG)
    if "peft_type" not in settings and "fine_tune_type" in settings:
        raise MlxqError(
            f"{adapter.name} is an adapter of mlx-lm's. Merge it with `mlx_lm.fuse`, "
            f"or run its base with {argument('adapter_path')}."
        )
    lora.check(path, settings)
    if lora.WEIGHTS not in adapter.files:
        raise MlxqError(
            f"{adapter.name} has no {lora.WEIGHTS}. Load it with peft and save it again, as safetensors."
        )
    remedy = f"Set base_model_name_or_path in {path} to the base model's folder or Hub id."
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise MlxqError(f"{adapter.name} does not name its base. {remedy}")
    # A training run's relative path is often relative to somewhere above its output.
    starts = [] if adapter.repo else [Path(), *(adapter.folder.resolve() / "_").parents]
    folder = next((f for s in starts if (f := s / Path(name).expanduser()).is_dir()), None)
    if adapter.repo and Path(name).expanduser().exists():
        raise MlxqError(f"{adapter.name} names a folder, {name}, as its base. Download it, and give that.")
    try:
        base = locate(folder) if folder else locate(name, settings.get("revision"))
        base.require_model()
    except MlxqError as error:
        raise MlxqError(f"Cannot open the base of {adapter.name}. {error} {remedy}") from error
    return base


def _side_files(adapter: Location, base: Location) -> dict[str, Path]:
    """No file of the base's may outrank one of the adapter's, as chat_template.jinja does a config's."""
    own = [name for name in side_files(adapter.folder) if _TRAINED_WITH.search(name) or name.endswith(".py")]
    names = {*base.files, *side_files(base.folder)}
    if any(map(_VOCABULARY.search, own)):
        names = {name for name in names if not _TOKENIZER.search(name)}
    elif "tokenizer_config.json" in own and "chat_template" in read_json(
        adapter.folder / "tokenizer_config.json"
    ):
        names = {name for name in names if "chat_template" not in name}
    files = {name: base.folder / name for name in names if not (base.folder / name).is_dir()}
    if (adapter.folder / CARD).is_file():
        files[ADAPTER_CARD] = adapter.folder / CARD
    files |= {
        f"adapter-{name}": adapter.folder / name for name in side_files(adapter.folder) if is_licence(name)
    }
    return files | {name: adapter.folder / name for name in (*own, lora.CONFIG, lora.WEIGHTS)}


def with_base(location: Location) -> Location:
    """`location` itself, unless it is an adapter. Then a folder of links, which `Contents` reads merged."""
    if not _is_adapter(location):
        return location
    base = _base_of(location)
    location.fetch([lora.WEIGHTS])
    scratch = _UNTIL_EXIT.enter_context(scratch_folder())
    folder, files = Path(scratch, location.name.rpartition("/")[2]), _side_files(location, base)
    for name, target in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target.absolute())  # a Hub model's shards appear there when fetched
    if rows := lora.vocabulary(location.header(lora.WEIGHTS)):
        config = read_json(folder / "config.json")
        for section in (config, config.get("text_config")):
            if isinstance(section, dict) and ("vocab_size" in section or "text_config" not in section):
                section["vocab_size"] = rows
        (folder / "config.json").unlink()
        (folder / "config.json").write_text(json.dumps(config))
    names = tuple(sorted(name for name in files if "/" not in name))
    private = None if None in (location.private, base.private) else location.private or base.private
    return replace(
        location, folder=folder, files=names, base=base, private=private, gated=location.gated or base.gated
    )
