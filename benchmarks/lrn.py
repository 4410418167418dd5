"""LRN forward plus backward, against torch's own run eagerly and under torch.compile."""

from functools import partial

import torch
from torch.nn.functional import local_response_norm

from sparsewire import lrn

from .side_by_side import main, median_ms

CPU_SHAPES = [(4, 16, 8, 8), (8, 32, 12, 12), (32, 256, 27, 27)]
GPU_SHAPES = [(32, 64, 14, 14), (32, 256, 27, 27), (256, 96, 55, 55)]
VARIANTS = [("contiguous", 0.75), ("contiguous", 0.6), ("channels-last", 0.75), ("channels-last", 0.6)]


def rows(device="cpu", seconds=0.3):
    """One dictionary for each shape, layout and beta."""
    shapes = CPU_SHAPES if device == "cpu" else GPU_SHAPES
    return [row(shape, layout, beta, device, seconds) for shape in shapes for layout, beta in VARIANTS]


def row(shape, layout, beta, device, seconds):
    torch.manual_seed(0)
    memory_format = torch.channels_last if layout == "channels-last" else torch.contiguous_format
    x = torch.randn(shape, device=device).mul(10).contiguous(memory_format=memory_format).requires_grad_()
    dy = torch.randn_like(x)

    def theirs(x):
        return local_response_norm(x, 5, 1e-4, beta, 2.0)

    def both_ways(function):
        y = function(x)
        return y, *torch.autograd.grad(y, x, dy)

    torch.compiler.reset()  # Each row gets code specialized for it, and the limit on recompiling is never reached.
    functions = {
        "ours": lambda x: lrn(x, 5, 1e-4, beta, 2.0),
        "compiled": torch.compile(theirs, fullgraph=True, dynamic=False),
        "eager": theirs,
    }
    torch.testing.assert_close(both_ways(functions["ours"]), both_ways(theirs))
    ms = median_ms({name: partial(both_ways, function) for name, function in functions.items()}, device, seconds)
    return {
        "shape": "x".join(map(str, shape)),
        "layout": layout,
        "beta": beta,
        **{f"{name} ms": value for name, value in ms.items()},
        "vs compiled": ms["compiled"] / ms["ours"],
        "vs eager": ms["eager"] / ms["ours"],
    }


if __name__ == "__main__":
    main(rows, __doc__)
