"""The chat formats that a tokenizer's own settings leave unsaid."""

from pathlib import Path
from typing import Any

from mlxq.source.facts import Config

HARMONY_ENDS = ("<|return|>", "<|call|>")
"""A reply in gpt-oss's format ends at either. Early copies of its settings list only the first."""

_HARMONY_MARKS = {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"}


def is_harmony(tokenizer: Any) -> bool:
    return tokenizer.get_added_vocab().keys() >= _HARMONY_MARKS


def format_stops(tokenizer: Any) -> set[int]:
    """The tokens that end a reply in this tokenizer's chat format, beside those that its settings name."""
    added = tokenizer.get_added_vocab()
    return {added[mark] for mark in HARMONY_ENDS if mark in added} if is_harmony(tokenizer) else set()


def template_settings(folder: Path, config: Config) -> Config:
    """The setting that names mlx-lm's copy of a chat format that is published as Python and not as Jinja."""
    file = folder / "tokenizer.json"
    if config.get("model_type") == "deepseek_v32" and file.exists() and b"DSML" in file.read_bytes():
        return {"chat_template_type": "deepseek_v32"}
    return {}
