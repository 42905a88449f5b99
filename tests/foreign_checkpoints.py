"""Other tools' checkpoints, packed with NumPy from the formats' descriptions and none of mlxq's code."""

import json

import mlx.core as mx
import numpy as np
from models import make_model

KINDS = {mx.bfloat16: "BF16", mx.float16: "F16", mx.float32: "F32", mx.uint8: "U8", mx.int8: "I8"}
KINDS |= {mx.int32: "I32", mx.uint32: "U32", mx.int64: "I64", mx.bool_: "BOOL"}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Fp8:
    """Bytes that a header calls F8_E4M3."""

    def __init__(self, codes):
        self.codes = codes


def save(path, tensors):
    """A safetensors file that keeps the order of `tensors`."""
    header, data = {}, bytearray()
    for name, value in tensors.items():
        array = mx.array(value.codes if isinstance(value, Fp8) else value)
        raw = bytes(np.array(array.flatten().view(mx.uint8))) if array.size else b""
        kind = "F8_E4M3" if isinstance(value, Fp8) else KINDS[array.dtype]
        header[name] = {
            "dtype": kind,
            "shape": array.shape,
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def stream(codes, bits):
    """Each row as a little-endian bit stream in int32 words."""
    flat = ((codes[..., None] >> np.arange(bits)) & 1).reshape(*codes.shape[:-1], -1).astype(np.uint8)
    flat = np.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, -flat.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(flat, axis=-1, bitorder="little")).view(np.int32)


def integers(rng, shape, bits, group, sym=False, shuffled=False):
    """Random codes [N, K], scales and zeros [N, G], each column's group, and the weights that they mean."""
    rows, width = shape
    order = np.arange(width) // (width if group == -1 else group)
    order = rng.permutation(order) if shuffled else order
    counts = rows, order.max() + 1
    codes = rng.integers(0, 2**bits, shape)
    scales = (rng.uniform(0.2, 0.4, counts) * rng.choice([-1, 1], counts) / 2**bits).astype(np.float16)
    zeros = np.full(counts, 2 ** (bits - 1)) if sym else rng.integers(0, 2**bits, counts)
    return (
        codes,
        scales,
        zeros,
        order.astype(np.int32),
        scales[:, order].astype(np.float32) * (codes - zeros[:, order]),
    )


def gptq(rng, shape, bits=4, group=32, offset=1, g_idx=True, **kind):
    codes, scales, zeros, order, values = integers(rng, shape, bits, group, **kind)
    if bits == 3:
        qzeros = stream((zeros.T - offset) % 8, 3)
    else:  # GPTQModel subtracts from whole words
        qzeros = stream(zeros.T, bits) - stream(np.full(32, offset), bits)[0]
    parts = {".qweight": stream(codes, bits).T, ".qzeros": qzeros}
    return parts | {".scales": scales.T} | ({".g_idx": order} if g_idx else {}), values


def awq(rng, shape, group=32):
    codes, scales, zeros, _, values = integers(rng, shape, 4, group)

    def words(by_input):
        eights = by_input.reshape(len(by_input), -1, 8)
        return (eights << (4 * np.array([0, 4, 1, 5, 2, 6, 3, 7]))).sum(-1).astype(np.uint32).view(np.int32)

    return {".qweight": words(codes.T), ".qzeros": words(zeros.T), ".scales": scales.T}, values


def compressed(rng, shape, bits=4, group=32, sym=True, packed=True, shuffled=False):
    codes, scales, zeros, order, values = integers(rng, shape, bits, group, sym, shuffled)
    parts = {".weight_scale": scales} | ({".weight_g_idx": order} if shuffled else {})
    if packed:
        parts |= {".weight_packed": stream(codes, bits), ".weight_shape": np.array(shape)}
    else:
        parts[".weight"] = (codes - 2 ** (bits - 1)).astype(np.int8)
    if not sym:
        parts[".weight_zero_point"] = (
            stream(zeros.T, bits).T if packed else (zeros - 2 ** (bits - 1)).astype(np.int8)
        )
    return parts, values


def e4m3(codes):
    exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    return np.where(codes > 127, -1, 1) * np.where(
        exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64
    )


def fp8(rng, shape, block, suffix=".weight_scale_inv", powers=False, inverse=False):
    codes = (rng.integers(0, 127, shape) + 128 * rng.integers(0, 2, shape)).astype(np.uint8)
    rows, columns = np.arange(shape[0]) // block[0], np.arange(shape[1]) // block[1]
    exponents = rng.uniform(-12, -9, (rows[-1] + 1, columns[-1] + 1))
    scales = (2 ** (exponents.round() if powers else exponents)).astype(np.float32)
    if inverse:
        values = e4m3(codes).astype(np.float32) / (1 / scales)[rows][:, columns]
        return {".weight": Fp8(codes), suffix: 1 / scales}, values
    return {".weight": Fp8(codes), suffix: scales}, e4m3(codes) * scales[rows][:, columns]


def with_block_axes(parts, values):
    return parts | {".weight_scale": parts[".weight_scale"][:, None, :, None]}, values


def mxfp4(rng, shape, names=(".weight_packed", ".weight_scale")):
    codes = rng.integers(0, 16, shape)
    exponents = rng.integers(119, 123, (*shape[:-1], shape[-1] // 32))
    values = E2M1[codes] * np.repeat(2.0 ** (exponents - 127), 32, -1)
    return dict(
        zip(names, (stream(codes, 4).view(np.uint8), exponents.astype(np.uint8)), strict=True)
    ), values


def modelopt(rng, shape):
    codes, overall = rng.integers(0, 16, shape), np.float32(rng.uniform(1e-4, 2e-4))
    scales = rng.integers(100, 127, (shape[0], shape[1] // 16)).astype(np.uint8)
    parts = {".weight": stream(codes, 4).view(np.uint8), ".weight_scale": Fp8(scales)}
    values = (E2M1[codes] * np.repeat(e4m3(scales), 16, -1)).astype(np.float32) * overall
    return parts | {".weight_scale_2": np.array(overall)}, values


def set_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


def make_pair(root, settings, encode, architecture="llama", dtype=mx.float16, edit=None, **options):
    """A quantized checkpoint, and the float one that holds the values which it means.

    `encode(rng, module, shape)` gives a module's tensors by suffix and its values, or None to leave it.
    """
    quantized, plain = (
        make_model(root / n, architecture, dtype=dtype, **options) for n in ("quantized", "plain")
    )
    weights = mx.load(str(plain / "model.safetensors"))
    mx.eval(weights)
    if edit:
        edit(weights)
    rng, stored = np.random.default_rng(0), dict(weights)
    for name in sorted(weights):
        module = name.removesuffix(".weight")
        if name.endswith(("_proj.weight", "_linear.weight")) and (
            made := encode(rng, module, weights[name].shape)
        ):
            del stored[name]
            stored |= {module + suffix: part for suffix, part in made[0].items()}
            weights[name] = mx.array(made[1].astype(np.float32)).astype(dtype)
    save(quantized / "model.safetensors", stored)
    save(plain / "model.safetensors", weights)
    set_config(quantized, quantization_config=settings)
    return quantized, plain
