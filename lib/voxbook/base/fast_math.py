"""float32 `exp2` and `log` for numba kernels, written so that the loops that call them vectorise."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, types
from numba.extending import intrinsic

from voxbook.base.jit import kernel


@intrinsic
def _float_to_bits(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _, builder, __, values: builder.bitcast(values[0], ir.IntType(32))


@intrinsic
def _bits_to_float(_: Any, value: Any) -> Any:
    return types.float32(types.int32), lambda _, builder, __, values: builder.bitcast(values[0], ir.FloatType())


@kernel
def exp2(x: float) -> float:
    """`2ˣ` for -126 < x ≤ 0, to 3e-7: a power of two times a Taylor series."""
    integer_part = np.rint(x)
    t = (x - integer_part) * float32(0.6931471805599453)
    high_order_terms = float32(1 / 6) + t * (float32(1 / 24) + t * (float32(1 / 120) + t * float32(1 / 720)))
    series = float32(1) + t * (float32(1) + t * (float32(0.5) + t * high_order_terms))
    return series * _bits_to_float(int32((int32(integer_part) + int32(127)) << int32(23)))


@kernel
def log(x: float) -> float:
    """`ln x` for x > 0, to 2e-6: the exponent plus the series of 2 artanh."""
    exponent = int32(_float_to_bits(x) >> int32(23)) - int32(127)
    mantissa = _bits_to_float(int32((_float_to_bits(x) & int32(0x7FFFFF)) | int32(127 << 23)))
    t = (mantissa - float32(1)) / (mantissa + float32(1))
    u = t * t
    series = float32(2) + u * (float32(2 / 3) + u * (float32(2 / 5) + u * (float32(2 / 7) + u * float32(2 / 9))))
    return float32(int32(exponent)) * float32(0.6931471805599453) + t * series
