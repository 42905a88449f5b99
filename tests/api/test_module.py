"""`quantize_module`, judged by what the module computes afterwards."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlxq


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


def _inputs(count, *shape):
    """Features of very different sizes that go together, as in trained models."""
    mixing = mx.random.normal((64, 64), key=mx.random.key(1)) / mx.arange(1, 65)[:, None]
    return [mx.random.normal((*shape, 64)) @ mixing for _ in range(count)]


def _errors(build, forward, batches, unseen, recipe=None, **options):
    """The squared output error of mlxq over that of `nn.quantize`, the report, and the module."""
    models = []
    for _ in range(3):
        mx.random.seed(1)
        models.append(build())
    _, plain, ours = models
    report = mlxq.quantize_module(ours, recipe or {"*": 3}, iter(batches), forward=forward, **options)
    nn.quantize(plain, 64, 3, class_predicate=lambda path, _: path in report)
    truth, *outputs = (forward(model.eval(), unseen) for model in models)
    plain_error, error = (mx.square(output - truth).sum().item() for output in outputs)
    return error / plain_error, report, ours


def test_an_encoder_has_half_the_error_of_plain_rounding():
    *batches, unseen = _inputs(3, 8, 64)
    ratio, report, model = _errors(
        lambda: nn.TransformerEncoder(2, 64, 2, 128, dropout=0.5), lambda m, x: m(x, None), batches, unseen
    )
    assert ratio < 0.5 and len(report) == 12 and {m["solver"] for m in report.values()} == {"calibrated"}
    layer, entry = model.layers[1].linear2, report["layers.1.linear2"]
    assert type(layer) is nn.QuantizedLinear and (layer.bits, entry["role"]) == (3, "mlp")
    assert entry["bytes"] == layer.weight.nbytes + layer.scales.nbytes + layer.biases.nbytes


def test_an_encoder_and_decoder_take_batches_of_any_lengths():
    sources, targets = ([_inputs(1, 4, n)[0] for n in sizes] for sizes in ((90, 50, 20), (30, 70, 9)))
    *batches, unseen = ({"source": s, "target": t} for s, t in zip(sources, targets, strict=True))
    ratio, report, _ = _errors(
        lambda: nn.Transformer(64, 2, 1, 1, 128),
        lambda model, batch: model(batch["source"], batch["target"], None, None, None),
        batches,
        unseen,
        max_memory="64MB",
    )
    assert ratio < 0.7 and report["decoder.layers.0.cross_attention.key_proj"]["solver"] == "calibrated"


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.cast, self.read = (nn.Linear(64, 64) for _ in range(4))
        self.opened = [nn.Sequential(nn.Linear(64, 64)) for _ in range(2)]
        self.spare, self.narrow = nn.Linear(64, 64), nn.Linear(10, 64)

    def __call__(self, x):
        x = self.twice(self.twice(self.first(x)))
        x = self.cast(x.astype(self.cast.weight.dtype)) @ self.read.weight.T
        return self.opened[1](self.opened[0].layers[0](x))


def test_what_cannot_be_calibrated_or_quantized_is_named(notices):
    model, (x,) = Awkward(), _inputs(1, 256)
    before = model(x)
    report = mlxq.quantize_module(model, {"*": 6}, x)
    assert {path: entry["solver"] for path, entry in report.items()} == {
        **dict.fromkeys(("first", "opened.0.layers.0", "opened.1.layers.0"), "calibrated"),
        **dict.fromkeys(("twice", "spare"), "rtn"),
    }
    assert all(f": {name}." in notices() for name in ("twice", "cast", "read", "spare", "narrow"))
    assert mx.allclose(model(x), before, atol=0.05) and model.training


def test_lossless_and_plain_rounding_need_no_batches():
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8))
    model.layers[0].weight = ternary = mx.random.randint(-1, 2, (32, 64)) * 0.25
    report = mlxq.quantize_module(model, {"*": 4, "layers.0": {"lossless": True}}, method="rtn")
    layer = model.layers[0]
    decoded = mx.dequantize(layer.weight, layer.scales, layer.biases, layer.group_size, layer.bits)
    assert mx.array_equal(decoded, ternary) and report["layers.0"]["lossless"]
    assert (report["layers.1"]["solver"], model.layers[1].group_size) == ("rtn", 32)


@pytest.mark.parametrize(
    ("recipe", "batches", "message"),
    [
        ({"*": 4}, [], "no batches"),
        ({"*": 4}, [mx.ones((2, 5))], "fails on the first batch.*`forward`"),
        ({"*": 4}, [mx.ones((2, 64)), mx.full((2, 64), mx.nan)], "Batch 2 holds NaN"),
        ({"layer.9": 4}, [mx.ones((2, 64))], "layer.9"),
        ({"*": {"bits": 2, "lossless": True}}, [mx.ones((2, 64))], "cannot be lossless"),
    ],
)
def test_a_refusal_leaves_the_module_as_it_was(recipe, batches, message):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    before = tree_flatten(model.parameters())
    with pytest.raises(mlxq.MlxqError, match=message):
        mlxq.quantize_module(model, recipe, batches)
    assert all(a is b for (_, a), (_, b) in zip(before, tree_flatten(model.parameters()), strict=True))
