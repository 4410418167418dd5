"""How the kernels see a tensor: as flat memory, whichever of the two layouts it has."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .plain import reach


class Layout(NamedTuple):
    """`size` elements in samples of `period`, in which neighbouring channels lie `stride` apart.

    Channels-last makes every pixel a sample, with a stride of 1. The window reaches `below` and `above` channels.
    """

    size: int
    period: int
    stride: int
    below: int
    above: int


@lru_cache(256)
def layout_of(shape: torch.Size, contiguous: bool, nsize: int) -> Layout:
    """The layout of a tensor from `laid_out`."""
    stride = shape[2:].numel() if contiguous else 1
    return Layout(shape.numel(), shape[1] * stride, stride, *reach(nsize, shape[1]))


def laid_out(x: Tensor) -> Tensor:
    """`x` with no gaps, and with its channels either second or last in memory."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last) or x.movedim(1, -1).is_contiguous():
        return x
    return x.contiguous()


def laid_like(x: Tensor, other: Tensor) -> Tensor:
    """`other` with the dtype and strides of `x`."""
    return other if other.stride() == x.stride() and other.dtype == x.dtype else torch.empty_like(x).copy_(other)
