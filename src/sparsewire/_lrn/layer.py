"""The function, the module, and the swap for torch's layers."""

from numbers import Integral

import torch
from torch import Tensor, nn

from . import op


def lrn(
    x: Tensor,
    nsize: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    knorm: float = 2.0,
    out: Tensor | None = None,
    *,
    allow_even: bool = False,
) -> Tensor:
    """`x / (knorm + alpha / nsize * sum of x**2 over nsize neighbouring channels) ** beta`.

    Channels are axis 1. The divisor stays `nsize` where the window is cut short by the first or last channel. Half
    types are computed in float32, and under autocast the result is float32, like that of torch's own layer.

    Args:
        x: A floating-point tensor of rank 2 or more. Channels-last stays channels-last.
        nsize: The width of the window; it may exceed the number of channels.
        alpha: The weight of the squares.
        beta: The exponent.
        knorm: The constant. Torch calls it `k`, and its default there is 1.
        out: A tensor of the same shape that is overwritten and returned. It may be `x`, and gradients flow through it.
        allow_even: Accept an even `nsize`, with the extra channel on the low side as in torch.
    """
    _check_window(nsize, allow_even)
    if x.ndim < 2:
        raise ValueError(f"LRN needs channels on axis 1, but the input has shape {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"LRN needs a floating-point input, not {x.dtype}")
    if out is not None:
        if out.shape != x.shape:
            raise ValueError(f"out has shape {tuple(out.shape)}, but the input has shape {tuple(x.shape)}")
        if not out.is_floating_point():
            raise TypeError(f"out must be a floating-point tensor, not {out.dtype}")
        if x.requires_grad and torch.is_grad_enabled():
            x = x.clone()  # Backward needs the input, which `out` may share memory with.
    if x.element_size() < 4 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.float()
    y = op.apply(x, int(nsize), float(alpha), float(beta), float(knorm))
    return y if out is None else out.copy_(y)


torch.fx.wrap("lrn")  # Symbolic tracing records the call, as it does for torch's own layer.


class LRN(nn.Module):
    """`lrn` as a layer. It has no parameters."""

    def __init__(
        self, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2.0, *, allow_even: bool = False
    ) -> None:
        super().__init__()
        _check_window(nsize, allow_even)
        self.nsize, self.alpha, self.beta, self.knorm, self.allow_even = nsize, alpha, beta, knorm, allow_even

    def forward(self, input: Tensor) -> Tensor:
        return lrn(input, self.nsize, self.alpha, self.beta, self.knorm, allow_even=self.allow_even)

    def extra_repr(self) -> str:
        even = ", allow_even=True" if self.allow_even else ""
        return f"{self.nsize}, alpha={self.alpha}, beta={self.beta}, knorm={self.knorm}{even}"


def swap_lrn(model: nn.Module) -> nn.Module:
    """Turn every `nn.LocalResponseNorm` in `model` into an `LRN` with the same results, in place; return `model`.

    The layers stay the same objects, so hooks and other references to them keep working. Subclasses are left alone.
    """
    for layer in model.modules():
        if type(layer) is nn.LocalResponseNorm:
            settings = vars(layer)
            size = settings.pop("size")
            settings.update(nsize=size, knorm=settings.pop("k"), allow_even=size % 2 == 0)
            layer.__class__ = LRN  # type: ignore[assignment]
    return model


def _check_window(nsize: int, allow_even: bool) -> None:
    if not isinstance(nsize, (int, torch.SymInt, Integral)) or nsize < 1:
        raise ValueError(f"nsize must be a positive integer, not {nsize!r}")
    if nsize % 2 == 0 and not allow_even:
        raise ValueError(f"nsize must be odd, not {nsize}; allow_even=True gives torch's off-centre window")
