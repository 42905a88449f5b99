"""Text to windows of tokens: the bundled text, a user's files, or what the model writes itself."""

import hashlib
import json
import os
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.checkpoint.architecture import summary
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.textfile import read_text
from mlxq.wording import argument

WINDOW = 512
MIN_TOKENS = 64
BUNDLED_TOKENS = 32768
"""The bundled text has at least this many under any usual tokenizer."""
TEXT = Path(__file__).parent / "text"
CALIBRATION_FILES = tuple(TEXT / f"{n}.jsonl" for n in ("prose", "code", "chat", "mathematics", "languages"))
EVALUATION_FILE = TEXT / "evaluation.jsonl"

_FILE_BYTES = 1 << 30
_PIECE = 4000
"""Characters. A long document is cut into pieces, so that every part of it can be drawn."""

_TODAY = re.compile(r"strftime_now\([^()]*\)")
_ROLES = {"human": "user", "gpt": "assistant"}

Document = dict[str, Any]
"""`text`, or `messages` and perhaps `tools`."""


def _content(content: Any) -> Any:
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(str(part["text"]) for part in content)
    return "" if content is None else content


def _document(record: Any, place: str) -> Document:
    if isinstance(record, str):
        return {"text": record}
    fields = {str(k).strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    if isinstance(fields.get("text"), str):
        return {"text": fields["text"]}
    turns = fields.get("messages") or fields.get("conversations")
    if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        roles = [str(turn.get("role") or turn.get("from") or "") for turn in turns]
        contents = [_content(turn.get("content", turn.get("value"))) for turn in turns]
        if all(roles) and all(isinstance(content, str) for content in contents):
            messages = [
                turn | {"role": _ROLES.get(role, role), "content": content}
                for turn, role, content in zip(turns, roles, contents, strict=True)
            ]
            return {"messages": messages, "tools": fields.get("tools")}
    raise MlxqError(f'{place} needs "text" (a string) or "messages" (a list of role and content). Fix it.')


def _records(text: str, path: Path) -> Iterator[Document]:
    """JSON values one after another, on one line each or several, or an array of them."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while position < len(text):
        end = position + 1
        if text[position] not in " \t\n,\ufeff":
            try:
                value, end = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                line, cause = getattr(error, "lineno", line), getattr(error, "msg", "too deep")
                raise MlxqError(
                    f"{path}, line {line} is not JSON ({cause}). "
                    "Fix it, or name the file .txt to use it as plain text."
                ) from None
            for record in value if isinstance(value, list) else [value]:
                yield _document(record, f"{path}, line {line}")
        line += text.count("\n", position, end)
        position = end


def read_documents(path: str | os.PathLike[str]) -> list[Document]:
    """A text file as one document, or the records of a JSONL file."""
    path = Path(path)
    text = read_text(path, _FILE_BYTES)
    opening = "".join(text[:200].split())
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or opening.startswith(
        ('{"text"', '{"messages"')
    ):
        documents = list(_records(text, path))
    else:
        documents = [{"text": text}]
    if not (documents := [d for d in documents if d.get("messages") or d["text"].strip()]):
        raise MlxqError(f"{path} holds no text. Give a file that does.")
    return documents


def _transcript(document: Document) -> list[dict[str, str]]:
    """Alternating user and assistant turns, which any template takes, with tool calls written out."""
    turns: list[dict[str, str]] = []
    for message in document["messages"]:
        role = "assistant" if message["role"] == "assistant" else "user"
        calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
        text = "\n".join(filter(None, [message["content"], *calls]))
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += f"\n\n{text}"
        else:
            turns.append({"role": role, "content": text})
    return turns


def render(document: Document, tokenizer: Any) -> str:
    """The document as the model would see it."""
    if "text" in document:
        return document["text"]
    turns = _transcript(document)
    template = tokenizer.chat_template
    if not template:
        return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)
    has_calls = any(message.get("tool_calls") for message in document["messages"])
    attempts = [(turns, None)]
    if not has_calls or "tool_calls" in str(template):
        attempts.insert(0, (document["messages"], document["tools"]))
    # A template that writes today's date would change the output's bytes from day to day.
    dated = isinstance(template, str) and _TODAY.search(template)
    fixed = {"chat_template": _TODAY.sub('"January 01, 2025"', template)} if dated else {}
    for messages, tools in attempts:
        try:
            return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **fixed)
        except Exception as error:
            failure = error
    raise MlxqError(
        f"The model's chat template refuses a conversation ({summary(failure)}). Give it as text."
    )


def _pieces(documents: list[Document]) -> list[Document]:
    pieces = []
    for document in documents:
        if "text" not in document:
            pieces.append(document)
            continue
        text, start = document["text"], 0
        while start < len(text):
            end = text.find("\n", start + _PIECE, start + 2 * _PIECE) + 1 or start + 2 * _PIECE
            pieces.append({"text": text[start:end]})
            start = end
    return pieces


def _interleaved(files: Sequence[list[Document]]) -> list[Document]:
    """A seeded shuffle in which every opening stretch has each file's share."""
    rng, keyed = random.Random(0), []
    for pieces in map(_pieces, files):
        rng.shuffle(pieces)
        keyed += [((i + 0.5) / len(pieces), piece) for i, piece in enumerate(pieces)]
    return [piece for _, piece in sorted(keyed, key=lambda pair: pair[0])]


def digest(windows: mx.array) -> str:
    return hashlib.sha256(np.asarray(windows, "<i4").tobytes()).hexdigest()


def window_length(config: dict[str, Any]) -> int:
    config = config.get("text_config") or config
    return min(WINDOW, config.get("max_position_embeddings") or config.get("n_positions") or WINDOW)


def to_windows(files: Sequence[list[Document]], tokenizer: Any, tokens: int, length: int) -> mx.array:
    """About `tokens` tokens, drawn evenly. Each window opens as the tokenizer opens any text."""
    if tokens < MIN_TOKENS:
        raise MlxqError(
            f"{argument('calibration_tokens')} is {tokens}. Give at least {MIN_TOKENS}; thousands work best."
        )
    opening = [t for t in tokenizer.encode("a")[:1] if t == tokenizer.bos_token_id]
    ids: list[int] = []
    for document in _interleaved(files):
        if len(ids) >= tokens:
            break
        ids += tokenizer.encode(render(document, tokenizer).rstrip("\n") + "\n\n", add_special_tokens=False)
    if len(ids) < MIN_TOKENS:
        raise MlxqError(f"The calibration text has {len(ids)} tokens. Give at least {MIN_TOKENS}.")
    if len(ids) < tokens:
        notice(f"The calibration text has {len(ids):,} tokens, fewer than the {tokens:,} asked for.")
    length = min(length, tokens, len(ids))
    body = length - len(opening)
    count = min(len(ids) // body, tokens // length)
    return mx.array([opening + ids[i * body : (i + 1) * body] for i in range(count)], mx.int32)
