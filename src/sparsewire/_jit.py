"""How Numba kernels are compiled and spread over threads.

Kernels are serial and release the GIL. Numba's own thread pool is avoided: it ignores torch's thread count, and it
does not survive both a fork and concurrent callers.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numba
import torch

T = TypeVar("T")


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with the GIL released, cached on disk wherever a cache folder is writable."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(nogil=True, cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # Numba raises at decoration when it has nowhere to cache.
            return numba.njit(nogil=True, error_model="numpy", **options)(function)

    return decorate


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sparsewire-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def spread(work: Callable[[int, int], T], count: int, grain: int) -> list[T]:
    """Call `work(start, stop)` over `range(count)` on up to torch's thread count; results come in order.

    Each thread gets at least `grain` items, so small jobs stay on the calling thread.
    """
    parts = min(torch.get_num_threads(), count // max(grain, 1))
    if parts <= 1:
        return [work(0, count)]
    first, *rest = pairwise(count * part // parts for part in range(parts + 1))
    futures = [_pool().submit(work, *span) for span in rest]
    try:
        result = work(*first)
    finally:  # Kernels write through raw pointers, so none may outlive this call.
        others = [future.result() for future in futures]
    return [result, *others]
