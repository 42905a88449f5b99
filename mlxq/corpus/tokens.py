"""Documents to windows of tokens."""

import hashlib
import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.corpus.chat import TemplateError, chat_text, opening_tokens
from mlxq.corpus.documents import read_documents as read_documents
from mlxq.corpus.records import Document
from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.wording import argument

MIN_TOKENS = 64
BUNDLED_TOKENS = 32768
"""The bundled text has at least this many under any usual tokenizer."""
TEXT = Path(__file__).parent / "text"
CALIBRATION_FILES = tuple(TEXT / f"{n}.jsonl" for n in ("prose", "code", "chat", "mathematics", "languages"))
EVALUATION_FILE = TEXT / "evaluation.jsonl"

_PIECE = 4000
"""Characters. A long document is cut into pieces, so that every part of it can be drawn."""

_TODAY = re.compile(r"strftime_now\([^()]*\)")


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


def _plain(turns: list[dict[str, str]]) -> str:
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns)


def _through_template(messages: Any, tools: Any, tokenizer: Any) -> str:
    # A template that writes today's date would change the output's bytes from day to day.
    is_dated = isinstance(template := tokenizer.chat_template, str) and _TODAY.search(template)
    fixed = {"chat_template": _TODAY.sub('"January 01, 2025"', template)} if is_dated else {}
    return chat_text(tokenizer, messages, tools, fixed, reply=False)


def render(document: Document, tokenizer: Any) -> str:
    """The document as the model would see it. Raises TemplateError if the template takes it in no form."""
    if "text" in document:
        return document["text"]
    if not (tokenizer.has_chat_template and document["messages"]):
        return _plain(_transcript(document))
    try:
        return _through_template(document["messages"], document["tools"], tokenizer)
    except TemplateError as refusal:
        text = _through_template(_transcript(document), None, tokenizer)
        if not document.get("place", str(TEXT)).startswith(str(TEXT)):
            notice(
                f"The model's chat template refuses some conversations ({refusal}), "
                "so those are read as turns of the user and the assistant alone."
            )
        return text


def as_text(document: Document, tokenizer: Any) -> str:
    """`render`, or a plain transcript of a conversation that the chat template refuses."""
    try:
        return render(document, tokenizer)
    except TemplateError as refusal:
        notice(
            f"The model's chat template refuses some conversations ({refusal}), "
            "so those are read as plain transcripts."
        )
        return _plain(_transcript(document))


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


def token_ids(files: Sequence[list[Document]], tokenizer: Any, tokens: int) -> list[int]:
    """Documents drawn evenly from `files`, until they reach `tokens` tokens or run out."""
    ids: list[int] = []
    for document in _interleaved(files):
        if len(ids) >= tokens:
            break
        ids += tokenizer.encode(as_text(document, tokenizer).rstrip("\n") + "\n\n", add_special_tokens=False)
    return ids


def to_windows(files: Sequence[list[Document]], tokenizer: Any, tokens: int, length: int) -> mx.array:
    """About `tokens` tokens, drawn evenly. Each window opens as any text of the model does."""
    if tokens < MIN_TOKENS:
        raise MlxqError(
            f"{argument('calibration_tokens')} is {tokens}. Give at least {MIN_TOKENS}; thousands work best."
        )
    opening = opening_tokens(tokenizer)
    ids = token_ids(files, tokenizer, tokens)
    if len(ids) < MIN_TOKENS:
        raise MlxqError(f"The calibration text has {len(ids)} tokens. Give at least {MIN_TOKENS}.")
    if len(ids) < tokens:
        notice(f"The calibration text has {len(ids):,} tokens, fewer than the {tokens:,} asked for.")
    length = min(length, tokens, len(ids))
    body = length - len(opening)
    count = min(len(ids) // body, tokens // length)
    return mx.array([opening + ids[i * body : (i + 1) * body] for i in range(count)], mx.int32)
