"""The short windows that protect a model's way with the first token of a text."""

import mlx.core as mx
from models import make_model
from tokenizers.processors import TemplateProcessing

from mlxq.corpus.batches import openings_of
from mlxq.source.architecture import load_tokenizer

WINDOWS = mx.arange(1024).reshape(2, 512) + 1000


def test_texts_open_with_tokens_from_all_over_and_chats_with_their_template(tmp_path):
    tokenizer = load_tokenizer(make_model(tmp_path))
    openings = openings_of(WINDOWS, tokenizer).tolist()
    chat = tokenizer.encode("<|user|>H")
    assert len(openings) == 32 and openings.count(chat) == 2
    others = [pair for pair in openings[::2] if pair != chat]
    assert len({first for first, _ in others}) == 14 and all(b == a + 1 for a, b in others)


def test_half_of_the_openings_start_with_tokens_from_all_over_the_vocabulary(tmp_path):
    tokenizer = load_tokenizer(make_model(tmp_path))
    firsts = openings_of(WINDOWS, tokenizer)[1::2, 0].tolist()
    assert [16 * token // tokenizer.vocab_size for token in firsts] == list(range(16))


def test_a_model_whose_texts_open_with_one_token_sees_no_other(tmp_path):
    tokenizer = load_tokenizer(make_model(tmp_path))
    tokenizer.bos_token = "<0>"
    tokenizer.chat_template = "{{ raise_exception('No chats') }}"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<0> $A", special_tokens=[("<0>", tokenizer.bos_token_id)]
    )
    first, second = openings_of(WINDOWS, tokenizer).T.tolist()
    assert set(first) == {tokenizer.bos_token_id} and len(set(second)) == 32
