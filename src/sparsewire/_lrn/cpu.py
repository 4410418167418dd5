"""Fused Numba kernels.

They walk the flat memory of a `Layout` in segments that fit the first-level cache. A block is one long sample or a
segment's worth of short ones, and threads take whole blocks.
"""

import mmap
from collections.abc import Callable
from ctypes import CDLL, c_size_t, c_void_p
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from .._jit import kernel, spread
from .._memory import array_at
from .layout import layout_of
from .power import powers

_SEGMENT = 1024
_TAPS = 5  # Channels of the window that one pass adds up.
_ELEMENTS_PER_THREAD = 2**18
_LIKE = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0, np.float64)}


def forward(x: Tensor, *settings: Any) -> Tensor:
    return _run(_forward, (x,), *settings)


def backward(x: Tensor, dy: Tensor, *settings: Any) -> Tensor:
    return _run(_backward, (x, dy), *settings)


def _run(
    body: Callable[..., None], inputs: tuple[Tensor, ...], nsize: int, alpha: float, beta: float, knorm: float
) -> Tensor:
    """Run a kernel on inputs with equal strides. Half types go through float32, which is also the result's dtype."""
    if inputs[0].dtype not in _LIKE:
        inputs = tuple(tensor.float() for tensor in inputs)
    x = inputs[0]
    result = _empty_like(x)
    layout = layout_of(x.shape, x.is_contiguous(), nsize)
    block, places = _blocks(layout.period)
    addresses = map(Tensor.data_ptr, (*inputs, result))
    work = partial(body, *addresses, _LIKE[x.dtype], block, places, *layout, alpha / nsize, beta, knorm)
    spread(work, -(-layout.size // block), _ELEMENTS_PER_THREAD // block)
    return result


@lru_cache(64)
def _blocks(period: int) -> tuple[int, np.ndarray]:
    """The size of a block, and where each element of its first segment lies within its sample."""
    return period * max(_SEGMENT // period, 1), (np.arange(_SEGMENT) % period).astype(np.int32)


def _empty_like(x: Tensor) -> Tensor:
    """Asks for huge pages, as NumPy does: faulting in a large result 4 KiB at a time takes longer than computing it."""
    result = torch.empty_like(x)
    if result.nbytes >= 2**22 and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -result.data_ptr() % mmap.PAGESIZE
        _libc().madvise(c_void_p(result.data_ptr() + skip), c_size_t(result.nbytes - skip), mmap.MADV_HUGEPAGE)
    return result


@cache
def _libc() -> CDLL:
    return CDLL(None)


@register_jitable(fastmath={"contract"})
def _window_sums(
    values: Any, start: int, places: Any, period: int, stride: int, below: int, above: int,
    square: bool, offset: Any, weight: Any, sums: Any,
) -> None:  # fmt: skip
    """`offset + weight * sum` of a block's `values`, or their squares, over the windows of the segment at `start`."""
    zero = values.dtype.type(0)
    for lowest in range(-below, above + 1, _TAPS):
        for i in range(len(sums)):
            total = zero
            for tap in range(_TAPS):  # Unrolled, which leaves all that does not depend on `i` outside the loop.
                shift = start + (lowest + tap) * stride
                low = min(max(-shift, 0), _SEGMENT)
                high = min(max(period - shift, 0), _SEGMENT) if lowest + tap <= above else low
                inside = np.uint32(places[i] - np.int32(low)) < np.uint32(high - low)
                value = values[np.uint64(i + shift)] if inside else zero
                total += value * value if square else value
            sums[i] = (offset if lowest == -below else sums[i]) + weight * total


@kernel(fastmath={"contract"})
def _forward(
    x_at: int, y_at: int, like: Any, block: int, places: Any,
    size: int, period: int, stride: int, below: int, above: int,
    weight: float, beta: float, knorm: float, first: int, stop: int,
) -> None:  # fmt: skip
    real = like.dtype.type
    all_x, all_y = array_at(x_at, size, like), array_at(y_at, size, like)
    scratch = np.empty(_SEGMENT, like.dtype)
    for at in range(first * block, stop * block, block):
        xs, ys = all_x[at : at + block], all_y[at : at + block]
        for start in range(0, len(xs), _SEGMENT):
            x, y = xs[start : start + _SEGMENT], ys[start : start + _SEGMENT]
            base = scratch[: len(x)]
            _window_sums(xs, start, places, period, stride, below, above, True, real(knorm), real(weight), base)
            powers(base, -beta, y)
            for i in range(len(x)):
                y[i] *= x[i]


@kernel(fastmath={"contract"})
def _backward(
    x_at: int, dy_at: int, dx_at: int, like: Any, block: int, places: Any,
    size: int, period: int, stride: int, below: int, above: int,
    weight: float, beta: float, knorm: float, first: int, stop: int,
) -> None:  # fmt: skip
    real = like.dtype.type
    all_x, all_dy, all_dx = array_at(x_at, size, like), array_at(dy_at, size, like), array_at(dx_at, size, like)
    scratch, terms = np.empty(_SEGMENT, like.dtype), np.empty(block, like.dtype)
    for at in range(first * block, stop * block, block):
        xs, dys, dxs = all_x[at : at + block], all_dy[at : at + block], all_dx[at : at + block]
        for start in range(0, len(xs), _SEGMENT):
            end = start + _SEGMENT
            x, dy, dx, term = xs[start:end], dys[start:end], dxs[start:end], terms[start:end]
            base = scratch[: len(x)]
            _window_sums(xs, start, places, period, stride, below, above, True, real(knorm), real(weight), base)
            powers(base, -beta, dx)
            for i in range(len(x)):
                dx[i] *= dy[i]
                term[i] = dx[i] * (x[i] / base[i])
        for start in range(0, len(xs), _SEGMENT):
            x, dx = xs[start : start + _SEGMENT], dxs[start : start + _SEGMENT]
            crossed, factor = scratch[: len(x)], real(2 * weight * beta)
            _window_sums(terms, start, places, period, stride, above, below, False, real(0), factor, crossed)
            for i in range(len(x)):
                dx[i] -= x[i] * crossed[i]
