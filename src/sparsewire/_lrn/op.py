"""The operators `sparsewire::lrn` and `sparsewire::lrn_backward`, and the choice of code behind them.

They are registered with `torch.library.Library`, because `custom_op`'s wrappers cost more than a small LRN does.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._gpu import runs_triton
from . import cpu, plain
from .layout import laid_like, laid_out

_library = torch.library.Library("sparsewire", "FRAGMENT")
_SETTINGS = "int nsize, float alpha, float beta, float knorm"
_library.define(f"lrn(Tensor x, {_SETTINGS}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.define(f"lrn_backward(Tensor x, Tensor dy, {_SETTINGS}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
forward_op = torch.ops.sparsewire.lrn.default
backward_op = torch.ops.sparsewire.lrn_backward.default


def apply(x: Tensor, *settings: Any) -> Tensor:
    """LRN through the operator, or through the definition on other devices and under `torch.func` or forward AD."""
    if (
        not (x.is_cpu or x.is_cuda)
        or torch._C._are_functorch_transforms_active()
        or forward_ad.unpack_dual(x).tangent is not None
    ):
        return plain.forward(x, *settings)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return forward_op(x, *settings)
    return _differentiable(x, *settings)  # What the operator would call, without one trip through the dispatcher.


class _LRN(torch.autograd.Function):
    """Saves only the input: recomputing the power is cheaper than writing and reading it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = settings
        with torch._C._AutoDispatchBelowAutograd():
            return forward_op(x, *settings)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        differentiate = plain.backward if torch.is_grad_enabled() else backward_op  # Enabled under `create_graph`.
        return differentiate(*ctx.saved_tensors, *grads, *ctx.settings), None, None, None, None


_differentiable = _LRN.apply


def _kernels(x: Tensor, *settings: Any) -> ModuleType:
    if x.numel():
        if x.is_cpu:
            return cpu
        if runs_triton(x.device):
            from . import gpu

            if gpu.serves(x, *settings):
                return gpu
    return plain


def _forward(x: Tensor, *settings: Any) -> Tensor:
    x = laid_out(x)
    return laid_like(x, _kernels(x, *settings).forward(x, *settings))


def _backward(x: Tensor, dy: Tensor, *settings: Any) -> Tensor:
    if dy.shape != x.shape or dy.device != x.device:
        raise ValueError(f"the gradient is {tuple(dy.shape)} on {dy.device}, the input {tuple(x.shape)} on {x.device}")
    x = laid_out(x)
    return laid_like(x, _kernels(x, *settings).backward(x, laid_like(x, dy), *settings))


def _fake(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(laid_out(x))


for _name, _implementation in (("lrn", _forward), ("lrn_backward", _backward)):
    _library.impl(_name, _implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsewire::{_name}", _fake, lib=_library)
_library.impl("lrn", _differentiable, "Autograd")
