"""Vector code that reads MLX's stored weights, as LLVM instructions.

LLVM turns vectors of 16 lanes into whatever the processor has: AVX-512, AVX2, SSE or NEON.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

LANES = 16

_BYTE, _WORD, _LONG, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "e8m0": 8, "e4m3": 8, "e2m1": 4}
_SMALL_FLOATS = {"float16": (5, 10), "e4m3": (4, 3), "e2m1": (2, 1)}
"""Bits of exponent and of mantissa."""

_PREFETCH_BYTES = 2048


class Format(NamedTuple):
    """How a row of weights is stored."""

    bits: int
    code: str
    """`integer`, or the floating-point type of a code."""
    group_size: int = 0
    scale: str = ""
    """The type of the scales, if there are any. Integer codes have biases of that type too."""

    @property
    def per_lane(self) -> int:
        """The most codes, as a power of two, that a 32-bit lane holds."""
        return 1 << (32 // self.bits).bit_length() - 1

    @property
    def scale_bytes(self) -> int:
        return _BITS.get(self.scale, 0) // 8


class Emitter:
    """Writes the code for a block of a row: `lanes` lanes, each with `per_lane` neighbouring weights.

    A row is given by the addresses of its words, scales and biases.
    """

    def __init__(self, builder: ir.IRBuilder, form: Format, lanes: int, per_lane: int) -> None:
        self._b, self._form, self._lanes, self._per_lane = builder, form, lanes, per_lane
        self._words, self._floats = ir.VectorType(_WORD, lanes), ir.VectorType(_FLOAT, lanes)

    def _all(self, value: float) -> ir.Constant:
        return (self._floats if isinstance(value, float) else self._words)([value] * self._lanes)

    def _pointer(self, address: ir.Value, kind: ir.Type, offset: int = 0) -> ir.Value:
        return self._b.inttoptr(self._b.add(address, _LONG(offset)), kind.as_pointer())

    def _load(self, address: ir.Value, kind: ir.Type, offset: int = 0) -> ir.Value:
        return self._b.load(self._pointer(address, kind, offset), align=1)

    def _shuffle(self, vector: ir.Value, places: Iterable[int]) -> ir.Value:
        order = list(places)
        return self._b.shuffle_vector(vector, vector, ir.VectorType(_WORD, len(order))(order))

    def _intrinsic(self, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self._b.call(cgutils.get_or_insert_function(self._b.module, kind, name), values)

    def _multiply_add(self, a: ir.Value, b: ir.Value, total: ir.Value | None) -> ir.Value:
        if total is None:
            return self._b.fmul(a, b)
        return self._intrinsic(f"llvm.fmuladd.v{self._lanes}f32", self._floats, a, b, total)

    def _place(self, address: ir.Value, column: ir.Value, times: int, over: int) -> ir.Value:
        return self._b.add(address, self._b.udiv(self._b.mul(column, _LONG(times)), _LONG(over)))

    def _packed(self, words: ir.Value, column: ir.Value) -> ir.Value:
        """Each lane's codes in its lowest bits."""
        b, width = self._b, self._per_lane * self._form.bits
        address = self._place(words, column, self._form.bits, 8)
        if width in (8, 16, 32):
            return self._widened(self._load(address, ir.VectorType(ir.IntType(width), self._lanes)))
        size, starts = self._lanes * width // 8, range(0, self._lanes * width, width)
        places = (min(start // 8 + i, size - 1) for start in starts for i in range(4))
        lanes = b.bitcast(self._shuffle(self._load(address, ir.VectorType(_BYTE, size)), places), self._words)
        return b.lshr(lanes, self._words([start % 8 for start in starts]))

    def _widened(self, vector: ir.Value) -> ir.Value:
        return vector if vector.type == self._words else self._b.zext(vector, self._words)

    def _float(self, kind: str, bits: ir.Value) -> ir.Value:
        """The floats of type `kind` in the lowest bits of each lane."""
        b = self._b
        if kind not in _SMALL_FLOATS:
            shift = {"float32": 0, "bfloat16": 16, "e8m0": 23}[kind]
            return b.bitcast(b.shl(bits, self._all(shift)), self._floats)
        exponent, mantissa = _SMALL_FLOATS[kind]
        size, bias = exponent + mantissa, 2 ** (exponent - 1) - 1
        magnitude = b.and_(bits, self._all(2**size - 1))
        normal = b.add(b.shl(magnitude, self._all(23 - mantissa)), self._all(127 - bias << 23))
        subnormal = b.fmul(b.sitofp(magnitude, self._floats), self._all(2.0 ** (1 - bias - mantissa)))
        is_small = b.icmp_signed("<", magnitude, self._all(2**mantissa))
        value = b.select(is_small, b.bitcast(subnormal, self._words), normal)
        sign = b.shl(b.lshr(bits, self._all(size)), self._all(31))
        return b.bitcast(b.or_(value, sign), self._floats)

    def _code(self, packed: ir.Value, position: int) -> ir.Value:
        """An integer code is masked where it lies, which saves a shift: see `input_factors`."""
        b, bits = self._b, self._form.bits
        shift = position * bits
        if self._form.code != "integer":
            return self._float(self._form.code, b.lshr(packed, self._all(shift)))
        if shift + bits == 32:
            return b.sitofp(b.lshr(packed, self._all(shift)), self._floats)
        return b.sitofp(b.and_(packed, self._all(2**bits - 1 << shift)), self._floats)

    def _by_lane(self, table: ir.Value, column: ir.Value) -> ir.Value:
        """The scale or bias of each lane's group."""
        form, b = self._form, self._b
        groups = [lane * self._per_lane // form.group_size for lane in range(self._lanes)]
        address = self._place(table, b.udiv(column, _LONG(form.group_size)), form.scale_bytes, 1)
        stored = self._load(address, ir.VectorType(ir.IntType(8 * form.scale_bytes), groups[-1] + 1))
        return self._float(form.scale, self._widened(self._shuffle(stored, groups)))

    def decode(self, row: Any, column: ir.Value, out: ir.Value) -> None:
        """Store the weights from `column` on as float32, at their place in the row at `out`."""
        words, scales, biases = row
        values = self._code(self._packed(words, column), 0)
        if self._form.scale:
            bias = self._by_lane(biases, column) if self._form.code == "integer" else None
            values = self._multiply_add(values, self._by_lane(scales, column), bias)
        self._b.store(values, self._pointer(self._place(out, column, 4, 1), self._floats), align=1)

    def _add_block(self, total: ir.Value, row: Any, column: ir.Value, x: ir.Value) -> ir.Value:
        (words, scales, biases), b = row, self._b
        ahead = self._pointer(self._place(words, column, self._form.bits, 8), _BYTE, _PREFETCH_BYTES)
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), ahead, _WORD(0), _WORD(3), _WORD(1))
        packed, sums = self._packed(words, column), dict[int, ir.Value]()
        inputs = [self._load(x, self._floats, 4 * self._lanes * i) for i in range(self._per_lane + 1)]
        for i in range(self._per_lane):  # two sums, so that each addition need not wait for the last
            sums[i % 2] = self._multiply_add(self._code(packed, i), inputs[i], sums.get(i % 2))
        dot = b.fadd(sums[0], sums[1]) if 1 in sums else sums[0]
        if not self._form.scale:
            return b.fadd(total, dot)
        if self._form.code == "integer":
            total = self._multiply_add(self._by_lane(biases, column), inputs[-1], total)
        return self._multiply_add(self._by_lane(scales, column), dot, total)

    def dot(self, row: Any, width: ir.Value, x: ir.Value) -> ir.Value:
        """A row of `width` weights times the input at `x`, which `product.lay_out` has arranged."""
        b, span = self._b, _LONG(self._lanes * self._per_lane)
        total, last = cgutils.alloca_once(b, self._floats), b.sub(width, span)
        b.store(self._all(0.0), total)
        with cgutils.for_range_slice(b, _LONG(0), width, span) as (start, block):
            column = b.select(b.icmp_signed("<", start, last), start, last)
            inputs = self._place(x, block, 4 * self._lanes * (self._per_lane + 1), 1)
            b.store(self._add_block(b.load(total), row, column, inputs), total)
        sums, half = b.load(total), self._lanes
        while half := half // 2:
            sums = b.fadd(self._shuffle(sums, range(half)), self._shuffle(sums, range(half, 2 * half)))
        return b.extract_element(sums, _WORD(0))


def input_factors(form: Format) -> list[float]:
    """For each position in a lane, what its input is multiplied by to undo the place of its code."""
    shifts = range(0, form.per_lane * form.bits, form.bits)
    return [2.0**-s if form.code == "integer" and s + form.bits < 32 else 1.0 for s in shifts]
