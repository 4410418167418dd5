"""Powers that vectorize. Numba's `**` calls the C library one element at a time, which would be most of LRN's cost."""

from math import factorial, log, sqrt
from typing import Any

import numpy as np
from numba.extending import overload


def powers(bases: Any, exponent: float, results: Any) -> None:
    """`results[:] = bases ** exponent`, to a few units in the last place. Only for use in kernels."""


@overload(powers, strict=False, jit_options={"error_model": "numpy", "fastmath": {"contract"}})
def _specialize(bases: Any, exponent: Any, results: Any) -> Any:
    real: Any = np.dtype(f"float{bases.dtype.bitwidth}").type
    whole: Any = np.dtype(f"int{bases.dtype.bitwidth}").type
    log_terms, exp_terms = (5, 8) if real is np.float32 else (11, 14)
    # Series, highest term first: log2(m) in odd powers of (m - 1) / (m + 1), and 2**f in powers of f.
    log_series = tuple(real(2 / log(2) / (2 * k + 1)) for k in reversed(range(log_terms)))
    exp_series = tuple(real(log(2) ** k / factorial(k)) for k in reversed(range(exp_terms)))
    info = np.finfo(real)
    fraction_bits, smallest, largest, widest = info.nmant, info.tiny, info.max, real(info.maxexp - 3)
    root_half, one = real(sqrt(0.5)).view(whole), real(1)
    rounder = real(1.5 * 2**fraction_bits)  # Adding it leaves the nearest integer in the low bits.

    def implementation(bases: Any, exponent: Any, results: Any) -> None:
        # `high` is short enough for its product with a binary exponent to be exact.
        power = real(exponent)
        high = whole(real(exponent).view(whole) & -4096).view(real)
        low = real(exponent - high)
        unusual = False
        for i in range(len(bases)):
            base = bases[i]
            bits = real(base).view(whole)
            e = whole(whole(bits - root_half) >> fraction_bits)
            m = whole(bits - (e << fraction_bits)).view(real)  # base = m * 2**e, with m within sqrt(2) of 1
            z = (m - one) / (m + one)
            series = log_series[0]
            for k in range(1, log_terms):
                series = series * (z * z) + log_series[k]
            exact, rest = high * real(e), low * real(e) + power * (series * z)
            rounded = exact + rest + rounder
            n = rounded - rounder
            f = exact - n + rest  # result = 2**f * 2**n, with f within 1/2 of 0
            series = exp_series[0]
            for k in range(1, exp_terms):
                series = series * f + exp_series[k]
            results[i] = whole(real(series).view(whole) + (real(rounded).view(whole) << fraction_bits)).view(real)
            unusual |= not ((base >= smallest) & (base <= largest) & (abs(n) <= widest))
        if unusual:  # Some base is not a positive normal number, or its power is not.
            for i in range(len(bases)):
                results[i] = np.float64(bases[i]) ** exponent

    return implementation
