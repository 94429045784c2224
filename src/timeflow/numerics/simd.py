"""Vectors of floats as values in numba kernels, and a hint to the processor's cache.

numba's own vectoriser keeps running sums in memory. These stay in registers, and LLVM splits them to fit
any processor. Positions are flat ones in a contiguous array, and are not checked.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, types
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from timeflow.numerics.arrays import Floats

intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as an argument.

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # type: ignore[attr-defined]
LANES = 32 if "+avx512f" in _FEATURES else 16
"""The neighbour search keeps five vectors in registers, and only AVX-512 has room for five of 32."""
_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


class Vector(types.Type):
    """`LANES` floats. They take ``+``, ``-`` and ``*``, with a vector or one float32 on the right."""


_vector = Vector("Vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def aligned(shape: tuple[int, ...]) -> Floats:
    """Make an empty array that starts on a line of the cache, so that no vector straddles a spare one."""
    spare = np.empty(math.prod(shape) + LANES, np.float32)
    return spare[-spare.ctypes.data // spare.itemsize % LANES :][: math.prod(shape)].reshape(shape)


@intrinsic
def zeros(_: Any) -> Any:
    """Make a vector of zeros."""
    return _vector(), lambda *_: _FLOATS(None)


@intrinsic
def load(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Read up to `count` floats. The other lanes are 0."""

    def emit(context: Any, builder: Any, _: Any, given: Any) -> Any:
        address = _address(context, builder, array, given, _FLOATS)
        wanted = _first_lanes(builder, given[2])

        def masked() -> Any:
            arguments = [address, _INT(4), wanted, _FLOATS(None)]
            return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, arguments)

        if "+avx" in _FEATURES:
            return masked()
        # Arm has no masked load, and would branch on each lane. So read all lanes where the array has them.
        left = builder.sub(context.make_array(array)(context, builder, given[0]).nitems, given[1])
        enough = [builder.icmp_signed(">=", number, number.type(LANES)) for number in (given[2], left)]
        values = alloca_once(builder, _FLOATS)
        with builder.if_else(builder.or_(*enough), likely=True) as (inside, at_the_end):
            with inside:
                builder.store(builder.select(wanted, builder.load(address, align=4), _FLOATS(None)), values)
            with at_the_end:
                builder.store(masked(), values)
        return builder.load(values)

    return _vector(array, types.intp, types.int32), emit


@intrinsic
def store(_: Any, array: Any, start: Any, count: Any, values: Any) -> Any:
    """Write up to `count` floats."""

    def emit(context: Any, builder: Any, _: Any, given: Any) -> None:
        address = _address(context, builder, array, given, _FLOATS)
        arguments = [given[3], address, _INT(4), _first_lanes(builder, given[2])]
        _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments)

    return types.void(array, types.intp, types.int32, _vector), emit


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start to fetch an element that will soon be read. Any position is safe."""

    def emit(context: Any, builder: Any, _: Any, given: Any) -> None:
        address = _address(context, builder, array, given, ir.IntType(8))
        for_reading, into_all_caches, as_data = _INT(0), _INT(3), _INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, for_reading, into_all_caches, as_data])

    return types.void(array, types.intp), emit


@intrinsic
def lane(_: Any, values: Any, position: Any) -> Any:
    """Take one float."""
    return types.float32(_vector, types.intp), lambda _, builder, __, given: builder.extract_element(*given)


@intrinsic
def sum_lanes(_: Any, values: Any) -> Any:
    """Add the floats up, by halves."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        (total,) = given
        while (count := total.type.count) > 1:
            low, high = (
                builder.shuffle_vector(total, total, ir.VectorType(_INT, count // 2)(list(lanes)))
                for lanes in (range(count // 2), range(count // 2, count))
            )
            total = builder.fadd(low, high)
        return builder.extract_element(total, _INT(0))

    return types.float32(_vector), emit


@intrinsic
def at_most(_: Any, values: Any, limit: Any) -> Any:
    """Set bit i of an integer where lane i is at most the limit, which is a vector or one float32."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        flags = builder.fcmp_ordered("<=", given[0], _spread(builder, given[1]))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(_vector, limit), emit


@intrinsic
def first_lane(_: Any, bits: Any) -> Any:
    """Find the lowest bit that is set."""
    return types.int64(types.int64), lambda _, builder, __, given: builder.cttz(*given, ir.IntType(1)(0))


def _define(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
            return getattr(builder, instruction)(given[0], _spread(builder, given[1]), flags=["contract"])

        return _vector(left, right), emit

    for symbol in operators:
        overload(symbol)(
            lambda left, right: (lambda left, right: apply(left, right)) if left == _vector else None
        )


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)


def _address(context: Any, builder: Any, kind: Any, given: Any, pointee: Any) -> Any:
    array, position, *_ = given
    element = builder.gep(context.make_array(kind)(context, builder, array).data, [position])
    return builder.bitcast(element, pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, kind, name), arguments)


def _spread(builder: Any, value: Any) -> Any:
    """Repeat a single number in all lanes."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), _spread(builder, count))
