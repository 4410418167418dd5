"""The definition, in plain torch. It serves every device, dtype and memory layout, and never waits for the device."""

from math import inf

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .rules import Rule


def normalize_(grads: list[Tensor], rule: Rule, scale: Tensor) -> Tensor:
    """Apply `rule` to one group, whose gradients are and stay multiplied by `scale`; return its unscaled norm."""
    home = grads[0].device
    wide = torch.float32 if home.type == "mps" else torch.float64
    grads = [grad for grad in grads if grad.numel()]
    if not grads:
        return torch.zeros((), dtype=wide, device=home)
    scale = scale.to(wide)

    # In units of the largest element, squares neither overflow nor vanish.
    peak = torch.stack([grad.abs().amax().to(home, wide) for grad in grads]).amax()
    unit = torch.where(peak.isfinite() & (peak > 0), peak, 1)
    length = vector_norm(torch.stack([vector_norm(grad.to(home, wide) / unit) for grad in grads]))
    norm = unit * length / scale
    if rule.above == rule.limit == inf:
        return norm

    for grad in grads:
        old = grad.to(home, wide)
        if rule.limit < inf:
            new = torch.where(old.isfinite(), old.clamp(-rule.limit * scale, rule.limit * scale), old)
        else:
            largest = min(torch.finfo(grad.dtype).max, torch.finfo(wide).max)  # A loss scale can pass float16's range.
            rescaled = (old / unit * (rule.target * scale / length)).clamp(-largest, largest)
            new = torch.where(length.isfinite() & (norm > rule.above), rescaled, old)
        grad.copy_(new)
    return norm
