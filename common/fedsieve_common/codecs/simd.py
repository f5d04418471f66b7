"""SIMD operations for kernels, on vectors of eight floats.

LLVM's own vectoriser finds neither butterflies within a register nor signs taken from bits. These operations are plain
IEEE arithmetic on LLVM vectors, which it lowers to AVX, SSE or NEON with the same results.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)


class _Lanes(types.Type):
    def __init__(self, vector: Any) -> None:
        self.vector = vector
        super().__init__(f"lanes({vector})")


_SINGLE, _DOUBLE = _Lanes(_FLOATS), _Lanes(_DOUBLES)


def _model(manager: Any, lanes: _Lanes) -> Any:
    return models.PrimitiveModel(manager, lanes, lanes.vector)


def _define_operator(symbol: Any, instruction: str) -> None:
    def result_type(left: Any, right: Any) -> Any:
        return left if isinstance(left, _Lanes) and left == right else None

    type_callable(symbol)(lambda _: result_type)
    lower_builtin(symbol, _Lanes, _Lanes)(lambda _, builder, __, pair: getattr(builder, instruction)(*pair))


register_model(_Lanes)(_model)
_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _operation(define: Callable[..., Any]) -> Callable[..., Any]:
    """Declares a Numba intrinsic. `define` takes the argument types, and returns the signature and an emitter."""
    operation: Callable[..., Any] = intrinsic(define)
    return operation


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _FLOATS.as_pointer())


def _broadcast(builder: Any, scalar: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _negate(builder: Any, value: Any, sign_bits: Any) -> Any:
    return builder.bitcast(builder.xor(builder.bitcast(value, _WORDS), sign_bits), _FLOATS)


@_operation
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return _SINGLE(array, types.int64), emit


@_operation
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)

    return types.void(array, types.int64, _SINGLE), emit


@_operation
def splat(_: Any, scalar: Any) -> Any:
    return _SINGLE(types.float32), lambda _, builder, __, arguments: _broadcast(builder, arguments[0], _FLOATS)


@_operation
def widen(_: Any, value: Any) -> Any:
    return _DOUBLE(_SINGLE), lambda _, builder, __, arguments: builder.fpext(arguments[0], _DOUBLES)


@_operation
def total(_: Any, value: Any) -> Any:
    """The sum of widened lanes, from first to last."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        result = ir.DoubleType()(0)
        for lane in range(LANES):
            result = builder.fadd(result, builder.extract_element(arguments[0], ir.IntType(32)(lane)))
        return result

    return types.float64(_DOUBLE), emit


@_operation
def flip(_: Any, value: Any, word: Any, byte: Any) -> Any:
    """Negates lane i where bit i of the word's given byte is set."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        value, word, byte = arguments
        # Shifting within halves lets an unrolled loop broadcast each half once, not each byte.
        half = builder.lshr(word, builder.mul(builder.and_(byte, byte.type(4)), byte.type(8)))
        skipped = builder.trunc(builder.mul(builder.and_(byte, byte.type(3)), byte.type(8)), ir.IntType(32))
        shifts = builder.sub(_WORDS([31 - lane for lane in range(LANES)]), _broadcast(builder, skipped, _WORDS))
        bits = builder.shl(_broadcast(builder, builder.trunc(half, ir.IntType(32)), _WORDS), shifts)
        return _negate(builder, value, builder.and_(bits, _WORDS([1 << 31] * LANES)))

    return _SINGLE(_SINGLE, types.uint64, types.int64), emit


@_operation
def butterflies(_: Any, value: Any) -> Any:
    """The unscaled Walsh-Hadamard transform of the lanes: strides 1, 2 and 4."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        value = arguments[0]
        for stride in (1, 2, 4):
            partner = builder.shuffle_vector(value, value, _WORDS([lane ^ stride for lane in range(LANES)]))
            signs = _WORDS([1 << 31 if lane & stride else 0 for lane in range(LANES)])
            value = builder.fadd(partner, _negate(builder, value, signs))
        return value

    return _SINGLE(_SINGLE), emit


@_operation
def pick(_: Any, choices: Any, codes: Any, index: Any) -> Any:
    """The lanes of `choices` that the eight codes from `index` on name."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[1])(context, builder, arguments[1]).data
        address = builder.bitcast(builder.gep(data, [arguments[2]]), ir.VectorType(ir.IntType(8), LANES).as_pointer())
        named, result = builder.zext(builder.load(address, align=1), _WORDS), _FLOATS(None)
        for lane in map(ir.IntType(32), range(LANES)):
            choice = builder.extract_element(arguments[0], builder.extract_element(named, lane))
            result = builder.insert_element(result, choice, lane)
        return result

    return _SINGLE(_SINGLE, codes, types.int64), emit


@_operation
def least(_: Any, left: Any, right: Any) -> Any:
    """The lesser of each pair of lanes, and a byte whose bit i says that lane i took `right`."""
    result = types.Tuple((_SINGLE, types.uint8))

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        left, right = arguments
        took_right = builder.fcmp_ordered("<", right, left)
        parts = builder.select(took_right, right, left), builder.bitcast(took_right, ir.IntType(LANES))
        return context.make_tuple(builder, result, parts)

    return result(_SINGLE, _SINGLE), emit
