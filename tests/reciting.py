"""Tokenizers with a family's marks, and models that recite a given reply whatever they are asked."""

import json

import mlx.core as mx
from models import make_model
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}CALLS<|end|>{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
REPLY = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
_CALLS = (
    "{% for call in m.tool_calls %}{% set tool_call = call.function %}"
    "<tool_call>{{ tool_call.name }}{{ tool_call.arguments | tojson }}</tool_call>{% endfor %}"
)
QWEN = TOOLS + TURNS.replace("CALLS", _CALLS) + REPLY
GRANITE = "{% if tools %}Respond with <|tool_call|>{% endif %}" + TOOLS + TURNS.replace("CALLS", "") + REPLY
LLAMA = TOOLS + TURNS.replace("CALLS", "") + REPLY
HARMONY = TOOLS + (
    "{% for m in messages %}{% if '<|channel|>' in m.content %}{{ raise_exception('Marks in content') }}"
    "{% endif %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
THINKING = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHANNELS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>", "<|constrain|>"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Bern"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def write_tokenizer(folder, template, marks=(), words=(), sentencepiece=False, eos="<|end|>", **settings):
    """Bytes, and a token for each of `words`. Returns the tokenizer."""
    if sentencepiece:
        spelled = [word.replace(" ", "▁") for word in words]
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127))]
    else:
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        spelled, pieces = (
            [splitter.pre_tokenize_str(word)[0][0] for word in words],
            sorted(splitter.alphabet()),
        )
    starts = list(dict.fromkeys(word[:end] for word in spelled for end in range(2, len(word) + 1)))
    vocabulary = {piece: i for i, piece in enumerate(pieces + starts)}
    tokenizer = Tokenizer(BPE(vocabulary, [(s[:-1], s[-1]) for s in starts], byte_fallback=sentencepiece))
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        steps = (
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        )
        tokenizer.decoder = decoders.Sequence(list(steps))
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(list(dict.fromkeys([eos, *marks])))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text('{"model_type": "llama"}')
    return tokenizer


def make_reciter(folder, reply, template=QWEN, marks=THINKING, eos="<|end|>"):
    """A model whose blocks add nothing. Each piece of `reply` is one token, and predicts the next one."""
    words = [piece for piece in reply if piece not in marks]
    tokenizer = write_tokenizer(folder, template, marks, words, eos=eos)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    ids = [
        tokenizer.token_to_id(piece) or tokenizer.token_to_id(spell(piece)[0][0]) for piece in [*reply, eos]
    ]
    size = -(-tokenizer.get_vocab_size() // 64) * 64

    def recite(weights):
        weights |= {name: 0 * w for name, w in weights.items() if "o_proj" in name or "down_proj" in name}
        embedding, head = mx.tile(mx.eye(64)[0], (size, 1)), mx.zeros((size, 64))
        for step, token in enumerate(ids):
            head[token, step], embedding[token] = 4, mx.eye(64)[(step + 1) % len(ids)]
        weights |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}

    make_model(
        folder,
        dtype=mx.float32,
        edit=recite,
        vocab_size=size,
        num_hidden_layers=1,
        max_position_embeddings=4096,
    )
    write_tokenizer(folder, template, marks, words, eos=eos)
    return folder
