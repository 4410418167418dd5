"""What the comparisons run through the `device` fixture cannot show: real compilation, launches, and waiting."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsewire._gpu import runs_triton
from sparsewire._lrn import LRN, op
from sparsewire.normalization import GradientNormalization, attach_normalization, gradients, normalize_gradients_

from .conftest import needs_cuda


@pytest.mark.triton
def test_kernels_compile_for_a_real_gpu(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("ahead_of_time.py")
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    loads = json.loads(result.stdout)
    assert len(loads) == 15
    # With a window of 5, a run of 4 needs 8 values of x forward, and 12 of x and 8 of dy backward.
    assert (loads["forward_kernel fp32"], loads["backward_kernel fp32"]) == (8, 20)


@pytest.mark.triton
def test_normalization_launches_three_kernels_for_any_number_of_layers(monkeypatch):
    from sparsewire.normalization import gpu

    launches = []
    for kernel in (gpu.measure, gpu.total, gpu.rewrite):
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *args, **kwargs: launches.append(args)])
    monkeypatch.setattr(gradients, "_kernels", lambda device: gpu.normalize_)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(8))).to("cuda" if torch.cuda.is_available() else "cpu")
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    normalize_gradients_(model, "ClipL2PerLayer", overrides={"1": "ClipElementWiseAbsoluteValue"})
    assert len(launches) == 3


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("mode", GradientNormalization)
def test_the_host_never_waits_for_the_gpu(mode):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), LRN(5), nn.Conv2d(16, 16, 3), LRN(13)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    attached = attach_normalization(optimizer, model, mode)
    scaler, x = torch.amp.GradScaler(init_scale=8), torch.randn(4, 3, 16, 16, device="cuda")
    try:
        for check in ("default", "error"):  # The first step compiles.
            torch.cuda.set_sync_debug_mode(check)
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(x).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert attached.norms
    assert all(norm.is_cuda and 0 < norm < torch.inf for norm in attached.norms.values())


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_operator_on_a_gpu(layout):
    x = torch.randn(8, 96, 27, 27, device="cuda").contiguous(memory_format=layout).requires_grad_()
    assert op._kernels(x, 5, 0.5, 0.75, 2.0).__name__.endswith("gpu" if runs_triton(x.device) else "plain")
    torch.library.opcheck(op.forward_op, (x, 5, 0.5, 0.75, 2.0))
    results = [torch.compile(LRN(5, 0.5), fullgraph=True)(x), LRN(5, 0.5)(x.cpu()).cuda()]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y, x, x.detach()) for y in results))
