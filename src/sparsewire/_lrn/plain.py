"""The definition, in plain torch. It serves every device, and can be differentiated any number of times."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def reach(nsize: int, channels: int) -> tuple[int, int]:
    """How many channels the window extends below and above its own, leaving out those that cannot exist."""
    return min(nsize // 2, max(channels - 1, 0)), min((nsize - 1) // 2, max(channels - 1, 0))


def forward(x: Tensor, nsize: int, alpha: float, beta: float, knorm: float) -> Tensor:
    wide = _widened(x)
    return (wide * _base(wide, nsize, alpha, knorm) ** -beta).to(x.dtype)


def backward(x: Tensor, dy: Tensor, nsize: int, alpha: float, beta: float, knorm: float) -> Tensor:
    wide = _widened(x)
    base = _base(wide, nsize, alpha, knorm)
    direct = dy * base**-beta
    below, above = reach(nsize, x.shape[1])
    crossed = _window_sum(direct * (wide / base), above, below)  # The channels whose window holds this one.
    return (direct - 2 * alpha * beta / nsize * wide * crossed).to(x.dtype)


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _base(x: Tensor, nsize: int, alpha: float, knorm: float) -> Tensor:
    return knorm + alpha / nsize * _window_sum(x * x, *reach(nsize, x.shape[1]))


def _window_sum(values: Tensor, below: int, above: int) -> Tensor:
    """Added term by term: a difference of running totals would lose small channels next to a large one."""
    padded = pad(values, (0, 0) * (values.ndim - 2) + (below, above))
    first, *rest = (padded.narrow(1, shift, values.shape[1]) for shift in range(below + above + 1))
    return sum(rest, first)
