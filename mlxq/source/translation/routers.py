"""The routing of ERNIE 4.5, Jamba and Qwen2 MoE as transformers computes it, in place of mlx-lm's."""

import re
from collections.abc import Mapping

import mlx.core as mx
import mlx.nn as nn

ERNIE_BIAS = re.compile(r"(.*\.mlp)\.(?:\w+\.)*e_score_correction_bias")


def _mixed(
    layer: nn.Module, x: mx.array, shares: mx.array, ranks: mx.array, k: int, normalize: bool
) -> mx.array:
    """The sum of the outputs of the `k` experts with the highest `ranks`, each by its share."""
    chosen = mx.stop_gradient(mx.argpartition(-ranks, k - 1, -1)[..., :k])
    shares = mx.take_along_axis(shares, chosen, -1)
    if normalize:
        shares = shares / mx.maximum(shares.sum(-1, keepdims=True), 1e-12)
    y = layer.switch_mlp(x, chosen)
    return (y * shares[..., None]).sum(-2).astype(y.dtype)


def _moe_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "switch_mlp" in module]


def keep_jamba_shares(model: nn.Module) -> None:
    for layer in _moe_layers(model):

        class Jamba(type(layer)):  # type: ignore[misc]
            def __call__(self, x: mx.array) -> mx.array:
                shares = mx.softmax(self.router(x).astype(mx.float32), -1)
                return _mixed(self, x, shares, shares, self.num_experts_per_tok, normalize=False)

        object.__setattr__(layer, "__class__", Jamba)


def normalize_qwen2_shares(model: nn.Module) -> None:
    for layer in _moe_layers(model):

        class Qwen2(type(layer)):  # type: ignore[misc]
            def __call__(self, x: mx.array) -> mx.array:
                shares = mx.softmax(self.gate(x).astype(mx.float32), -1)
                shared = mx.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)
                return _mixed(self, x, shares, shares, self.top_k, normalize=True) + shared

        object.__setattr__(layer, "__class__", Qwen2)


def add_ernie_bias(model: nn.Module) -> None:
    """Give each router its bias as a parameter. Stock mlx-lm drops a tensor of that name as it loads."""
    for layer in _moe_layers(model):

        class Ernie(type(layer)):  # type: ignore[misc]
            def __call__(self, x: mx.array) -> mx.array:
                shares = self.gate_act(self.gate(x).astype(mx.float32))
                ranks = shares + self.moe_statics.e_score_correction_bias[0]
                y = _mixed(self, x, shares, ranks, self.k, normalize=True)
                return y if self.shared_experts is None else y + self.shared_experts(x)

        layer.moe_statics = nn.Module()
        layer.moe_statics.e_score_correction_bias = mx.zeros((1, layer.gate.weight.shape[0]))
        object.__setattr__(layer, "__class__", Ernie)

    class KeepingBiases(type(model)):  # type: ignore[misc]
        def sanitize(self, weights: Mapping[str, mx.array]) -> dict[str, mx.array]:
            found = {name: ERNIE_BIAS.fullmatch(name) for name in weights if "mtp" not in name}
            biases = {
                f"{m[1]}.moe_statics.e_score_correction_bias": weights[n] for n, m in found.items() if m
            }
            return super().sanitize(dict(weights)) | biases

    object.__setattr__(model, "__class__", KeepingBiases)
