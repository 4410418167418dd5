"""Numba kernels over a table of chunks: each group is measured, then rewritten while it is still in the cache.

Threads take whole groups, except that a large group is shared out among them.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._jit import kernel, spread
from .._memory import STORAGE, array_at, narrow, widen
from .table import CHUNK, Table

_ELEMENTS_PER_THREAD = 2**21


def normalize_(table: Table, scale: Tensor) -> Tensor:
    """`plain.normalize_` for every group of the table."""
    chunks, bounds, like, loss_scale = table.chunks, table.bounds, STORAGE[table.dtype], float(scale)
    squares, norms = np.empty(len(chunks)), np.empty(len(table.rules))
    sizes = np.add.reduceat(chunks[:, 1], bounds[:-1])

    def whole_groups(groups: np.ndarray) -> None:
        grain = len(groups) * _ELEMENTS_PER_THREAD // max(int(sizes[groups].sum()), 1)
        arguments = (chunks, bounds, like, table.rules, squares, norms, loss_scale)
        spread(lambda a, b: _measure_and_rewrite(groups[a:b], *arguments), len(groups), grain)

    def split_group(group: int) -> None:
        own, sums = chunks[bounds[group] : bounds[group + 1]], squares[bounds[group] : bounds[group + 1]]
        spread(lambda a, b: _measure(own[a:b], like, sums[a:b]), len(own), _ELEMENTS_PER_THREAD // CHUNK)
        norm = norms[group] = _norm(sums, loss_scale)
        rule = table.rules[group]
        spread(lambda a, b: _rewrite(own[a:b], like, rule, norm, loss_scale), len(own), _ELEMENTS_PER_THREAD // CHUNK)

    large = sizes >= 2 * _ELEMENTS_PER_THREAD
    whole_groups(np.flatnonzero(~large))
    for group in np.flatnonzero(large).tolist():
        split_group(group)
    return torch.from_numpy(norms)


@kernel()
def _measure_and_rewrite(
    groups: Any, chunks: Any, bounds: Any, like: Any, rules: Any, squares: Any, norms: Any, scale: float
) -> None:
    for group in groups:
        own, sums = chunks[bounds[group] : bounds[group + 1]], squares[bounds[group] : bounds[group + 1]]
        _measure(own, like, sums)
        norms[group] = _norm(sums, scale)
        _rewrite(own, like, rules[group], norms[group], scale)


@kernel()
def _norm(squares: Any, scale: float) -> float:
    total = 0.0
    for i in range(len(squares)):
        total += squares[i]
    return math.sqrt(total) / scale


@kernel(fastmath={"reassoc", "contract"})
def _measure(chunks: Any, like: Any, squares: Any) -> None:
    for chunk in range(len(chunks)):
        grad = array_at(chunks[chunk, 0], chunks[chunk, 1], like)
        total = 0.0
        for i in range(len(grad)):
            value = np.float64(widen(grad[i]))
            total += value * value
        squares[chunk] = total


@kernel()
def _rewrite(chunks: Any, like: Any, rule: Any, norm: float, scale: float) -> None:
    above, target, limit = rule[0], rule[1], rule[2]
    for chunk in range(len(chunks)):
        grad = array_at(chunks[chunk, 0], chunks[chunk, 1], like)
        if above < norm < np.inf:
            # The factor may be beyond float32, so half of its exponent is applied first, which is exact.
            coarse = np.float32(math.ldexp(1.0, max(math.frexp(target / norm)[1] // 2, -126)))
            fine = np.float32(target / norm / coarse)
            for i in range(len(grad)):
                grad[i] = narrow(widen(grad[i]) * coarse * fine, like)
        elif limit < np.inf and not norm <= limit:
            bound = np.float32(limit * scale)
            for i in range(len(grad)):
                value = widen(grad[i])
                clamped = narrow(np.copysign(bound, value), like)
                grad[i] = clamped if (abs(value) > bound) & (abs(value) < np.inf) else grad[i]
