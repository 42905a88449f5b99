"""An architecture that mlx-lm does not have, loaded through `model_file`: `word_embeddings`, fused q/k/v."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs, create_attention_mask, scaled_dot_product_attention
from mlx_lm.models.switch_layers import SwitchGLU


@dataclass
class ModelArgs(BaseModelArgs):
    model_type: str
    hidden_size: int
    num_hidden_layers: int
    vocab_size: int


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv_proj = nn.Linear(width, 3 * width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def __call__(self, x, mask, cache):
        q, k, v = mx.split(self.qkv_proj(x)[:, None], 3, -1)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        return self.o_proj(scaled_dot_product_attention(q, k, v, cache, 0.125, mask)[:, 0])


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 4, bias=False)
        self.switch_mlp = SwitchGLU(width, width, 4)

    def __call__(self, x):
        scores = mx.softmax(self.gate(x), -1)
        chosen = mx.stop_gradient(mx.argsort(-scores, -1)[..., :2])
        return (self.switch_mlp(x, chosen) * mx.take_along_axis(scores, chosen, -1)[..., None]).sum(-2)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.self_attn, self.mlp = nn.RMSNorm(width), Attention(width), Experts(width)

    def __call__(self, x, mask, cache):
        return x + self.self_attn(self.norm(x), mask, cache) + self.mlp(self.norm(x))


class Trunk(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.word_embeddings = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = [Block(args.hidden_size) for _ in range(args.num_hidden_layers)]


class Model(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.model = args, Trunk(args)
        self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)

    @property
    def layers(self):
        return self.model.layers

    def __call__(self, inputs, cache=None):
        h = self.model.word_embeddings(inputs)
        cache = cache or [None] * len(self.layers)
        mask = create_attention_mask(h, cache[0])
        for layer, own in zip(self.layers, cache, strict=True):
            h = layer(h, mask, own)
        return self.lm_head(h)
