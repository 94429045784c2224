"""Vectors of floats as values in numba kernels, which the compiler keeps in registers.

numba's own vectoriser keeps running sums in memory. LLVM splits these vectors to fit any processor.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 32
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_FUSED = ("contract",)


class Vector(types.Type):
    """The numba type of `LANES` floats."""


vector = Vector("Vector")


@register_model(Vector)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, _FLOATS)


def _address(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
    return builder.bitcast(first, _FLOATS.as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    one = builder.insert_element(_FLOATS(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def zeros(_: Any) -> Any:
    """Make a vector of zeros."""
    return vector(), lambda *_: _FLOATS(None)


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """Read a vector from a contiguous float32 array, from the flat position `start` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=4)

    return vector(array, types.intp), emit


@intrinsic
def lane(_: Any, values: Any, position: Any) -> Any:
    """Take one float."""
    return types.float32(vector, types.intp), lambda _, builder, __, given: builder.extract_element(*given)


@intrinsic
def add_square(_: Any, total: Any, values: Any, origin: Any) -> Any:
    """Give ``total + (values − origin) ** 2``, where `origin` is one float."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        offset = builder.fsub(given[1], _repeated(builder, given[2]))
        return builder.fadd(given[0], builder.fmul(offset, offset, flags=_FUSED), flags=_FUSED)

    return vector(vector, vector, types.float32), emit


@intrinsic
def below(_: Any, values: Any, limit: Any) -> Any:
    """Set bit i of an integer where ``values[i] < limit``."""

    def emit(_: Any, builder: Any, __: Any, given: Any) -> Any:
        flags = builder.fcmp_ordered("<", given[0], _repeated(builder, given[1]))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(vector, types.float32), emit
