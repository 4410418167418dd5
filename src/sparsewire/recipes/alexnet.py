"""A small AlexNet."""

import math

import torch
from torch import Tensor, nn

from sparsewire._lrn import LRN


class SmallAlexNet(nn.Module):
    """Byte images `[batch, size, size, channels]` to logits `[batch, classes]`.

    Three convolutions, the first two with pooling and local response normalization, then two dense layers. Pooling
    comes first, as in CaffeNet, which leaves a quarter of the elements to normalize. Large images get a strided stem.
    """

    def __init__(self, size: int = 28, channels: int = 1, classes: int = 10, width: int = 16) -> None:
        super().__init__()
        stride = max(1, size // 32)
        grid = math.ceil(size / stride) // 4

        def stage(convolution: nn.Conv2d) -> list[nn.Module]:
            return [convolution, nn.MaxPool2d(2), nn.ReLU(), LRN(5, alpha=1.0, knorm=1.0)]

        self.layers = nn.Sequential(
            *stage(nn.Conv2d(channels, width, 2 * stride + 1, stride, padding=stride)),
            *stage(nn.Conv2d(width, 2 * width, 3, padding=1)),
            nn.Conv2d(2 * width, 4 * width, 3, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(4 * width * grid**2, 8 * width),
            nn.ReLU(),
        )
        self.head = nn.Linear(8 * width, classes)
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(images.permute(0, 3, 1, 2) / 64 - 1))
