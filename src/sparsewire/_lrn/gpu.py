"""Triton kernels: one launch each way, over the flat memory of a `Layout`.

A lane computes a *run* of neighbouring channels at one position, which share their loads and their powers. Backward
recomputes the powers in registers, so it reads two tensors and writes one. Runs and windows are unrolled, which is why
wide windows are left to the plain definition.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import layout_of

_BLOCK = 128
_RUN, _ADJACENT_RUN = 16, 4  # Where channels are adjacent in memory, a long run spreads a warp's loads too widely.
_WIDEST = 11


def serves(x: Tensor, nsize: int, alpha: float, beta: float, knorm: float) -> bool:
    """The kernels compute in float32, take the logarithm of the base, and index within a sample in 32 bits."""
    layout = layout_of(x.shape, x.is_contiguous(), nsize)
    return (
        x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and layout.below + layout.above < _WIDEST
        and knorm >= torch.finfo(torch.float32).tiny
        and alpha >= 0
        and layout.period < 2**29
    )


def forward(x: Tensor, *settings: Any) -> Tensor:
    return _launch(forward_kernel, (x,), *settings)


def backward(x: Tensor, dy: Tensor, *settings: Any) -> Tensor:
    return _launch(backward_kernel, (x, dy), *settings)


def _launch(body: Any, inputs: tuple[Tensor, ...], nsize: int, alpha: float, beta: float, knorm: float) -> Tensor:
    x = inputs[0]
    result = torch.empty_like(x)
    layout, channels = layout_of(x.shape, x.is_contiguous(), nsize), x.shape[1]
    run = min(_RUN if layout.stride > 1 else _ADJACENT_RUN, channels)
    lanes = layout.size // channels * -(-channels // run)
    with torch.cuda.device_of(x):
        body[(-(-lanes // _BLOCK),)](*inputs, result, alpha / nsize, beta, knorm, *layout, run, _BLOCK)
    return result


@triton.jit
def _locate(size: tl.tensor, period: tl.tensor, stride: tl.tensor, RUN: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The flat indices at which this program's runs start, their places within a sample, and which of them exist."""
    runs = (period + RUN * stride - 1) // (RUN * stride) * stride  # In one sample.
    first = tl.program_id(0).to(tl.int64) * BLOCK
    lanes = (first % runs).to(tl.int32) + tl.arange(0, BLOCK)
    run = lanes % runs
    place = run + run // stride * ((RUN - 1) * stride)
    start = (first // runs + lanes // runs) * period + place
    return start, place, start < size


@triton.jit
def _inside(place: tl.tensor, period: tl.tensor) -> tl.tensor:
    return place.to(tl.uint32, bitcast=True) < period  # A negative place becomes a very large one.


@triton.jit
def _channels(
    at: tl.tensor, place: tl.tensor, live: tl.tensor, period: tl.tensor, stride: tl.tensor,
    FIRST: tl.constexpr, STOP: tl.constexpr,
) -> tuple:  # fmt: skip
    """The elements from FIRST to before STOP channels further on, with zeros where that leaves the sample."""
    values: tl.tuple = ()
    for channel in tl.static_range(FIRST, STOP):
        values += (
            tl.load(at + channel * stride, live & _inside(place + channel * stride, period), 0.0).to(tl.float32),
        )
    return values


@triton.jit
def _squares(values: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    sums = values[FIRST] * values[FIRST]
    for index in tl.static_range(FIRST + 1, FIRST + COUNT):
        sums += values[index] * values[index]
    return sums


@triton.jit
def forward_kernel(
    x: tl.tensor, y: tl.tensor, weight: tl.tensor, beta: tl.tensor, knorm: tl.tensor,
    size: tl.tensor, period: tl.tensor, stride: tl.tensor,
    BELOW: tl.constexpr, ABOVE: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, place, live = _locate(size, period, stride, RUN, BLOCK)
    xs = _channels(x + start, place, live, period, stride, -BELOW, RUN + ABOVE)
    for channel in tl.static_range(RUN):
        base = knorm + weight * _squares(xs, channel, BELOW + ABOVE + 1)
        result = xs[BELOW + channel] * tl.exp2(-beta * tl.log2(base))
        tl.store(y + start + channel * stride, result, live & _inside(place + channel * stride, period))


@triton.jit
def backward_kernel(
    x: tl.tensor, dy: tl.tensor, dx: tl.tensor, weight: tl.tensor, beta: tl.tensor, knorm: tl.tensor,
    size: tl.tensor, period: tl.tensor, stride: tl.tensor,
    BELOW: tl.constexpr, ABOVE: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, place, live = _locate(size, period, stride, RUN, BLOCK)
    xs = _channels(x + start, place, live, period, stride, -BELOW - ABOVE, RUN + BELOW + ABOVE)
    dys = _channels(dy + start, place, live, period, stride, -ABOVE, RUN + BELOW)
    directs: tl.tuple = ()
    terms: tl.tuple = ()
    for index in tl.static_range(ABOVE + RUN + BELOW):  # Each channel whose window holds a part of the run.
        base = knorm + weight * _squares(xs, index, BELOW + ABOVE + 1)
        direct = dys[index] * tl.exp2(-beta * tl.log2(base))
        exists = _inside(place + (index - ABOVE) * stride, period)
        directs += (direct,)
        terms += (tl.where(exists, direct * (xs[BELOW + index] / base), 0.0),)
    for channel in tl.static_range(RUN):
        crossed = terms[channel]
        for other in tl.static_range(1, BELOW + ABOVE + 1):
            crossed += terms[channel + other]
        result = directs[ABOVE + channel] - 2 * weight * beta * xs[BELOW + ABOVE + channel] * crossed
        tl.store(dx + start + channel * stride, result, live & _inside(place + channel * stride, period))
