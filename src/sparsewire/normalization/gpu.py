"""Triton kernels over a table of chunks: one upload and three launches for any model, and the host never waits."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .table import Table

_ELEMENTS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_BLOCK = 2048


def normalize_(table: Table, scale: Tensor) -> Tensor:
    """`plain.normalize_` for every group of the table."""
    parts = [table.chunks.ravel(), table.bounds, table.rules.ravel().view(np.int64)]
    host = torch.from_numpy(np.concatenate(parts))
    if table.device.type == "cuda":  # Triton's interpreter runs on CPU tensors.
        host = host.pin_memory()
    chunks, bounds, rules = host.to(table.device, non_blocking=True).split([len(part) for part in parts])
    rules = rules.view(torch.float64)
    squares, norms = rules.new_empty(len(table.chunks)), rules.new_empty(len(table.rules))
    element = _ELEMENTS[table.dtype]
    with torch.cuda.device_of(norms):
        measure[(len(squares),)](chunks, squares, element, _BLOCK)
        total[(len(norms),)](bounds, squares, scale, norms, _BLOCK)
        rewrite[(len(squares),)](chunks, rules, norms, scale, element, torch.finfo(table.dtype).max, _BLOCK)
    return norms


@triton.jit
def measure(chunks: tl.tensor, squares: tl.tensor, ELEMENT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """The sum of squares of each chunk."""
    row = chunks + 3 * tl.program_id(0)
    grad, length = tl.load(row).to(tl.pointer_type(ELEMENT)), tl.load(row + 1)
    sums = tl.zeros([BLOCK], tl.float64)
    start = 0
    while start < length:
        i = start + tl.arange(0, BLOCK)
        value = tl.load(grad + i, i < length, 0.0).to(tl.float32).to(tl.float64)
        sums += value * value
        start += BLOCK
    tl.store(squares + tl.program_id(0), tl.sum(sums))


@triton.jit
def total(bounds: tl.tensor, squares: tl.tensor, scale: tl.tensor, norms: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The norm of each group, summed in a fixed order."""
    group = tl.program_id(0)
    start, stop = tl.load(bounds + group), tl.load(bounds + group + 1)
    sums = tl.zeros([BLOCK], tl.float64)
    while start < stop:
        i = start + tl.arange(0, BLOCK)
        sums += tl.load(squares + i, i < stop, 0.0)
        start += BLOCK
    tl.store(norms + group, tl.sqrt(tl.sum(sums)) / tl.load(scale))


@triton.jit
def rewrite(
    chunks: tl.tensor,
    rules: tl.tensor,
    norms: tl.tensor,
    scale: tl.tensor,
    ELEMENT: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rescale or clamp each chunk that needs it."""
    row = chunks + 3 * tl.program_id(0)
    grad, length, group = tl.load(row).to(tl.pointer_type(ELEMENT)), tl.load(row + 1), tl.load(row + 2)
    norm = tl.load(norms + group)
    above, target, limit = tl.load(rules + 3 * group), tl.load(rules + 3 * group + 1), tl.load(rules + 3 * group + 2)
    rescale = (above < norm) & (norm < float("inf"))
    if rescale | ((limit < float("inf")) & ~(norm <= limit)):
        factor = tl.where(rescale, target / norm, 1.0)
        bound = tl.minimum((limit * tl.load(scale)).to(tl.float32), LARGEST)
        start = 0
        while start < length:
            i = start + tl.arange(0, BLOCK)
            old = tl.load(grad + i, i < length, 0.0).to(tl.float32)
            new = tl.minimum(tl.maximum((old * factor).to(tl.float32), -bound), bound)
            tl.store(grad + i, new.to(ELEMENT), (i < length) & (tl.abs(old) <= LARGEST))
            start += BLOCK
