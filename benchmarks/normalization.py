"""Per-layer clipping against a loop of clip_grad_norm_(foreach=True)."""

import torch
from torch import nn

from sparsewire import normalize_gradients_

from .side_by_side import main, median_ms

MODELS = [(300, 32), (48, 512), (3, 4096)]  # Layers, and the width of each.
THRESHOLDS = {"all": 0.5, "none": 1e6}  # By the layers they clip.
VARIANTS = [(torch.float32, "all"), (torch.float32, "none"), (torch.bfloat16, "all")]


def rows(device="cpu", seconds=0.3):
    """One dictionary for each model and variant."""
    return [row(*size, *variant, device, seconds) for size in MODELS for variant in VARIANTS]


def row(depth, width, dtype, clipped, device, seconds):
    torch.manual_seed(0)
    threshold = THRESHOLDS[clipped]
    model = nn.Sequential(*(nn.Linear(width, width, device=device, dtype=dtype) for _ in range(depth)))
    layers = [list(layer.parameters()) for layer in model]  # Found once for torch; ours finds them in every call.
    fresh = [torch.randn_like(parameter) for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    grads = [parameter.grad for parameter in model.parameters()]
    contenders = {
        "ours": lambda: normalize_gradients_(model, "ClipL2PerLayer", threshold),
        "torch": lambda: [nn.utils.clip_grad_norm_(layer, threshold, foreach=True) for layer in layers],
    }
    ms = median_ms(contenders, device, seconds, prepare=lambda: torch._foreach_copy_(grads, fresh))
    return {
        "model": f"{depth} x Linear({width}, {width})",
        "dtype": str(dtype).removeprefix("torch."),
        "clipped": clipped,
        **{f"{name} ms": value for name, value in ms.items()},
        "vs torch": ms["torch"] / ms["ours"],
    }


if __name__ == "__main__":
    main(rows, __doc__)
