"""Vectorized elementary functions, accurate to a few ulp. LLVM would call libm lane by lane."""

import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from llvmlite import ir

from mixtura._jit.intrinsics.vector import emit_multiply_add
from mixtura._jit.numba_internals import Code, declare_llvm_function, define_intrinsic

MANTISSA_BITS = {32: 23, 64: 52}

# Cody-Waite split of ln 2. The high part has 12 bits, so its product with an exponent is exact.
LN2_HIGH = 2839 / 4096
LN2_LOW = float(Decimal(2).ln() - Decimal(LN2_HIGH))

ERFCX_CENTER = 3.75
ERFCX_DEGREE = 21


def _broadcast_constant(vector_type: Code, value: float) -> Code:
    return ir.Constant(vector_type, [value] * vector_type.count)


def _emit_polynomial(builder: Code, coefficients: Sequence[float], x: Code) -> Code:
    """Emit Σ `coefficients[i]` xⁱ, by Horner's rule."""
    value = _broadcast_constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = emit_multiply_add(builder, value, x, _broadcast_constant(x.type, coefficient))
    return value


@define_intrinsic
def compute_vector_exp(_: Code, vector: Code) -> Code:
    """Return eˣ for each lane x of `vector`. The result must be a normal floating-point number.

    Range reduction gives eˣ = 2ᵖ eʳ, with integer p and |r| ≤ ½ ln 2.
    """
    bits = vector.dtype.bitwidth
    term_count = 13 if bits == 64 else 8
    coefficients = [1 / math.factorial(i) for i in range(term_count)]

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        (x,) = values
        integer_type = ir.VectorType(ir.IntType(bits), vector.lanes)
        # Adding this constant shifts the fraction out of the mantissa, leaving p in its low bits.
        rounding_constant = _broadcast_constant(x.type, 1.5 * 2 ** MANTISSA_BITS[bits])
        log2_e = _broadcast_constant(x.type, 1 / math.log(2))
        rounded = emit_multiply_add(builder, x, log2_e, rounding_constant)
        power = builder.fsub(rounded, rounding_constant)
        reduced = emit_multiply_add(builder, power, _broadcast_constant(x.type, -LN2_HIGH), x)
        reduced = emit_multiply_add(builder, power, _broadcast_constant(x.type, -LN2_LOW), reduced)
        shift = _broadcast_constant(integer_type, MANTISSA_BITS[bits])
        exponent = builder.shl(builder.bitcast(rounded, integer_type), shift)
        unscaled = builder.bitcast(_emit_polynomial(builder, coefficients, reduced), integer_type)
        return builder.bitcast(builder.add(unscaled, exponent), x.type)

    return vector(vector), emit_code


@define_intrinsic
def compute_vector_log(_: Code, vector: Code) -> Code:
    """Return ln x for each lane x of `vector`, which must be a normal floating-point number.

    With x = 2ᵖ m and m near 1, ln x = p ln 2 + 2 artanh((m − 1)/(m + 1)).
    """
    bits = vector.dtype.bitwidth
    term_count = 10 if bits == 64 else 5
    coefficients = [2 / (2 * i + 1) for i in range(term_count)]

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        (x,) = values
        integer_type = ir.VectorType(ir.IntType(bits), vector.lanes)
        shift = _broadcast_constant(integer_type, MANTISSA_BITS[bits])
        ones = _broadcast_constant(x.type, 1.0)
        x_bits = builder.bitcast(x, integer_type)
        min_mantissa = builder.bitcast(_broadcast_constant(x.type, math.sqrt(0.5)), integer_type)
        exponent = builder.ashr(builder.sub(x_bits, min_mantissa), shift)
        mantissa = builder.bitcast(builder.sub(x_bits, builder.shl(exponent, shift)), x.type)
        # Only AVX-512 converts 64-bit integers to floats.
        exponent_int32 = builder.trunc(exponent, ir.VectorType(ir.IntType(32), vector.lanes))
        ratio = builder.fdiv(builder.fsub(mantissa, ones), builder.fadd(mantissa, ones))
        series = _emit_polynomial(builder, coefficients, builder.fmul(ratio, ratio))
        log_mantissa = builder.fmul(ratio, series)
        power = builder.sitofp(exponent_int32, x.type)
        ln2 = _broadcast_constant(x.type, math.log(2))
        return emit_multiply_add(builder, power, ln2, log_mantissa)

    return vector(vector), emit_code


def _compute_erfcx(x: float) -> float:
    """Return exp(x²) erfc(x) for x ≥ 0, by Laplace's continued fraction where that converges."""
    if x < 2:
        return math.exp(x * x) * math.erfc(x)
    denominator = x
    for i in range(200, 0, -1):
        denominator = x + i / 2 / denominator
    return 1 / (math.sqrt(math.pi) * denominator)


@define_intrinsic
def compute_vector_erfcx(_: Code, vector: Code) -> Code:
    """Return exp(x²) erfc(x) for each lane x of `vector`, which must be finite and not negative.

    The product with 1 + 2x is a smooth function of t = (x − c)/(x + c) on [−1, 1] (Shepherd and
    Laframboise 1981), which is interpolated at Chebyshev points.
    """

    def evaluate_product(t: float) -> float:
        x = ERFCX_CENTER * (1 + t) / (1 - t)
        return (1 + 2 * x) * _compute_erfcx(x)

    chebyshev = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(np.vectorize(evaluate_product), ERFCX_DEGREE)
    coefficients = chebyshev.cheb2poly(series).tolist()

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        (x,) = values
        center = _broadcast_constant(x.type, ERFCX_CENTER)
        t = builder.fdiv(builder.fsub(x, center), builder.fadd(x, center))
        divisor = _emit_polynomial(builder, [1.0, 2.0], x)
        return builder.fdiv(_emit_polynomial(builder, coefficients, t), divisor)

    return vector(vector), emit_code


@define_intrinsic
def compute_vector_sqrt(_: Code, vector: Code) -> Code:
    """Return the square root of each lane of `vector`."""

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        (x,) = values
        name = f"llvm.sqrt.v{vector.lanes}f{vector.dtype.bitwidth}"
        function = declare_llvm_function(builder.module, ir.FunctionType(x.type, [x.type]), name)
        return builder.call(function, values)

    return vector(vector), emit_code


@define_intrinsic
def compute_vector_sin(_: Code, vector: Code) -> Code:
    """Return sin x for each lane x of `vector`, by its Taylor series, for −π/2 ≤ x ≤ π/2."""
    coefficients = [(-1) ** i / math.factorial(2 * i + 1) for i in range(11)]

    def emit_code(context: Code, builder: Code, signature: Code, values: Code) -> Code:
        (x,) = values
        return builder.fmul(x, _emit_polynomial(builder, coefficients, builder.fmul(x, x)))

    return vector(vector), emit_code
