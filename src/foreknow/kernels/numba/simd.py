"""A numba SIMD type with one float64 lane for each of 16 examples, so that batched kernels read as scalar code.

The loop vectorizer cannot keep a sum in registers across the irregular links of a circuit, and does not vectorize `exp`
and `log`. LLVM maps this type to the SIMD instructions of the processor. `select_greater(a, b, x, y)` is the lane-wise
`x if a > b else y`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

from foreknow.kernels.jit import inline

type Vector = Any
"""A SIMD vector, or a scalar that is broadcast to one. It exists only in compiled code."""
type _Intrinsic = tuple[Signature, Callable[..., ir.Value]]

LANE_COUNT = 16
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023.0
_MIN_EXP_ARGUMENT = -700.0
_FLOATS = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_INTEGERS = ir.VectorType(ir.IntType(64), LANE_COUNT)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, value_type: types.Type) -> None:
        super().__init__(manager, value_type, _FLOATS)


def _define_operation(build: Callable[..., ir.Value]) -> Any:
    """Return an intrinsic that emits `build(builder, *vectors)`. Scalar arguments are broadcast to every lane."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        vectors = []
        for value, value_type in zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0]):
            if value_type != _VECTOR:
                scalar = context.cast(builder, value, value_type, types.float64)
                first = builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
                value = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))
            vectors.append(value)
        return build(builder, *vectors)

    return intrinsic(lambda _, *values: (_VECTOR(types.StarArgTuple.from_types(values)), generate))  # type: ignore[attr-defined]


def _register_operator(symbol: Callable[..., object], instruction: str) -> None:
    apply = _define_operation(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


def _shift_exponent(builder: ir.IRBuilder, instruction: str, x: ir.Value) -> ir.Value:
    shifted = getattr(builder, instruction)(builder.bitcast(x, _INTEGERS), _INTEGERS([_MANTISSA_BITS] * LANE_COUNT))
    return shifted if instruction == "lshr" else builder.bitcast(shifted, _FLOATS)


broadcast = _define_operation(lambda _, x: x)
select_greater = _define_operation(
    lambda builder, a, b, yes, no: builder.select(builder.fcmp_ordered(">", a, b), yes, no)
)
_low_bits_as_exponent = _define_operation(lambda builder, x: _shift_exponent(builder, "shl", x))
_exponent_field = _define_operation(
    lambda builder, x: builder.sitofp(
        builder.trunc(_shift_exponent(builder, "lshr", x), ir.VectorType(ir.IntType(32), LANE_COUNT)), _FLOATS
    )
)


def _get_row_pointer(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [builder.mul(row, row.type(LANE_COUNT))]), _FLOATS.as_pointer())


@intrinsic
def get_row(_: object, array: types.Array, row: types.Integer) -> _Intrinsic:
    """Load one row of an array from `allocate_rows` as a vector."""
    return _VECTOR(array, row), lambda *call: call[1].load(_get_row_pointer(*call), align=8)


@intrinsic
def set_row(_: object, array: types.Array, row: types.Integer, value: types.Type) -> _Intrinsic:
    """Store a vector in one row of an array from `allocate_rows`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        builder.store(arguments[2], _get_row_pointer(context, builder, signature, arguments), align=8)

    return types.void(array, row, value), generate


@numba.njit
def allocate_rows(count: int) -> np.ndarray:
    """Return an uninitialized scratch array `(count, LANE_COUNT)` that is aligned to a 64-byte cache line."""
    memory = np.empty(count * LANE_COUNT + 8)
    start = -(np.int64(memory.ctypes.data) // 8) % 8
    return memory[start : start + count * LANE_COUNT].reshape(count, LANE_COUNT)


def _transpose_vectors(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose a square matrix in registers, by repeated interleaving."""
    size = vectors[0].type.count
    half = len(vectors) // 2
    order = [index // 2 + size * (index % 2) for index in range(2 * size)]
    masks = [ir.VectorType(ir.IntType(32), size)(part) for part in (order[:size], order[size:])]
    for _ in range(half.bit_length()):
        vectors = [builder.shuffle_vector(a, b, mask) for a, b in zip(vectors, vectors[half:]) for mask in masks]
    return vectors


def _define_tile_transfer(is_load: bool) -> Any:
    """Return an intrinsic that transposes a square tile between an `(examples, columns)` array and a scratch array."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        (start, column, scratch) = arguments[1:]
        array_vector_type = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANE_COUNT)
        stride = cgutils.unpack_tuple(builder, array.shape)[1]
        data = context.make_array(signature.args[3])(context, builder, scratch).data

        def build_pointers(base: ir.Value, first: ir.Value, step: ir.Value, value_type: ir.Type) -> list[ir.Value]:
            offsets = (builder.add(first, builder.mul(step, step.type(n))) for n in range(LANE_COUNT))
            return [builder.bitcast(builder.gep(base, [offset]), value_type.as_pointer()) for offset in offsets]

        array_pointers = build_pointers(
            array.data, builder.add(builder.mul(start, stride), column), stride, array_vector_type
        )
        scratch_pointers = build_pointers(
            data, builder.mul(column, column.type(LANE_COUNT)), column.type(LANE_COUNT), _FLOATS
        )
        if is_load:
            for vector, pointer in zip(
                _transpose_vectors(builder, [builder.load(p, align=4) for p in array_pointers]), scratch_pointers
            ):
                builder.store(builder.fpext(vector, _FLOATS), pointer, align=8)
        else:
            vectors = [builder.fptrunc(builder.load(p, align=8), array_vector_type) for p in scratch_pointers]
            for vector, pointer in zip(_transpose_vectors(builder, vectors), array_pointers):
                builder.store(vector, pointer, align=4)

    return intrinsic(
        lambda _, array, start, column, scratch: (types.void(array, types.intp, types.intp, scratch), generate)
    )


_load_tile = _define_tile_transfer(True)
_store_tile = _define_tile_transfer(False)


@numba.njit
def load_batch(source: np.ndarray, start: int, target: np.ndarray) -> None:
    """Copy the examples from `start` of `(examples, columns)` to the lanes of `target`. Unused lanes get 0."""
    used_lanes = min(LANE_COUNT, len(source) - start)
    columns = source.shape[1]
    if used_lanes == LANE_COUNT and columns >= LANE_COUNT:
        for column in range(0, columns, LANE_COUNT):
            _load_tile(source, start, min(column, columns - LANE_COUNT), target)
    else:
        target[:columns] = 0.0
        for lane in range(used_lanes):
            for column in range(columns):
                target[column, lane] = source[start + lane, column]


@numba.njit
def store_batch(source: np.ndarray, start: int, target: np.ndarray) -> None:
    """Copy the lanes of `source` to the examples from `start` of `(examples, columns)`."""
    used_lanes = min(LANE_COUNT, len(target) - start)
    columns = target.shape[1]
    if used_lanes == LANE_COUNT and columns >= LANE_COUNT:
        for column in range(0, columns, LANE_COUNT):
            _store_tile(target, start, min(column, columns - LANE_COUNT), source)
    else:
        for lane in range(used_lanes):
            for column in range(columns):
                target[start + lane, column] = source[column, lane]


@inline
def maximum(a: Vector, b: Vector) -> Vector:
    return select_greater(a, b, a, b)


@inline
def propagate_nan(x: Vector) -> Vector:
    """Return NaN for NaN and +inf, else 0. Adding it preserves a NaN that comparisons would discard."""
    return 0.0 * maximum(-1.0, x)


_ROUNDING_OFFSET = 1.5 * 2.0**_MANTISSA_BITS + _EXPONENT_BIAS
"""Adding it rounds a float to an integer, and leaves that integer's biased exponent in the low bits."""
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
_EXP_SERIES = tuple(1 / math.factorial(k) for k in reversed(range(12)))
_ATANH_SERIES = tuple(2 / (2 * k + 1) for k in reversed(range(10)))


@inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Apply Horner's rule to odd and even powers separately, so that they pipeline. The highest power comes first."""
    square = x * x
    odd = broadcast(coefficients[0])
    even = broadcast(coefficients[1])
    for index in range(2, len(coefficients), 2):
        odd = odd * square + coefficients[index]
        even = even * square + coefficients[index + 1]
    return odd * x + even


@inline
def exp(x: Vector) -> Vector:
    """e^x for x ≤ 700, to 14 digits; 0 below -700 and for NaN."""
    clamped = maximum(x, _MIN_EXP_ARGUMENT)
    shifted = clamped * (1 / math.log(2)) + _ROUNDING_OFFSET
    power = shifted - _ROUNDING_OFFSET
    remainder = clamped - power * _LN2_HIGH - power * _LN2_LOW
    return select_greater(
        x, _MIN_EXP_ARGUMENT, _evaluate_polynomial(_EXP_SERIES, remainder) * _low_bits_as_exponent(shifted), 0.0
    )


@inline
def log(x: Vector) -> Vector:
    """ln x for x between 1e-300 and 1e300; -inf at 0."""
    power = _exponent_field(x * math.sqrt(2)) - _EXPONENT_BIAS
    mantissa = x * _low_bits_as_exponent(_ROUNDING_OFFSET - power)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    return select_greater(x, 0.0, z * _evaluate_polynomial(_ATANH_SERIES, z * z) + power * math.log(2), -math.inf)
