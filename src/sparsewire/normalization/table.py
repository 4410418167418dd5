"""Many gradients as one table of chunks, so that the number of kernel calls does not grow with the model."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .rules import Rule

CHUNK = 2**16


class Group(NamedTuple):
    """The gradients that share a norm."""

    grads: list[Tensor]
    rule: Rule


class Table(NamedTuple):
    """Groups of dense gradients with one device and dtype. Chunks are fixed, so sums do not depend on threads."""

    chunks: np.ndarray  # int64 rows: address, length, group
    bounds: np.ndarray  # int64: group g owns the chunks from bounds[g] to bounds[g + 1]
    rules: np.ndarray  # float64 rows, one a group: above, target, limit
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, groups: list[Group]) -> Self:
        first = groups[0].grads[0]
        width = first.element_size()
        tensors = [(grad.data_ptr(), grad.numel(), g) for g, group in enumerate(groups) for grad in group.grads]
        chunks = np.array(tensors, np.int64)
        if chunks[:, 1].max() > CHUNK:
            counts = np.maximum(-(-chunks[:, 1] // CHUNK), 1)
            chunks = chunks.repeat(counts, axis=0)
            offsets = (np.arange(len(chunks)) - (counts.cumsum() - counts).repeat(counts)) * CHUNK
            chunks[:, 0] += offsets * width
            chunks[:, 1] = np.minimum(chunks[:, 1] - offsets, CHUNK)
        bounds = chunks[:, 2].searchsorted(np.arange(len(groups) + 1))
        return cls(chunks, bounds, np.array([group.rule[1:] for group in groups]), first.dtype, first.device)


def tabulable(grad: Tensor) -> bool:
    """Whether the kernels can treat `grad` as one run of memory, and sum its squares in float64 without overflow."""
    return (
        type(grad) is Tensor
        and grad.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and (grad.is_contiguous() or grad.permute(sorted(range(grad.ndim), key=grad.stride)[::-1]).is_contiguous())
    )
