import pytest
import torch

from sparsewire._lrn import op, plain
from sparsewire.normalization import gradients

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(
    params=[
        "numba",
        "plain",
        pytest.param("triton", marks=pytest.mark.triton),
        pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda]),
    ]
)
def device(request, monkeypatch):
    """Route LRN and normalization through one implementation; gives the device that it runs on."""
    torch.manual_seed(0)
    if request.param == "plain":
        monkeypatch.setattr(gradients, "_kernels", lambda device: None)
        monkeypatch.setattr(op, "_kernels", lambda *_: plain)
    if request.param == "triton":
        from sparsewire._lrn import gpu as lrn_kernels
        from sparsewire.normalization import gpu as normalization_kernels

        def choose(x, *settings):
            return lrn_kernels if x.numel() and lrn_kernels.serves(x, *settings) else plain

        monkeypatch.setattr(gradients, "_kernels", lambda device: normalization_kernels.normalize_)
        monkeypatch.setattr(op, "_kernels", choose)
    return "cuda" if request.param in ("triton", "cuda") and torch.cuda.is_available() else "cpu"
