"""Whether Triton kernels can run on a device."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch


@cache
def runs_triton(device: torch.device) -> bool:
    """True for a GPU that Triton supports, given Triton and the C compiler with which it builds its launchers."""
    return (
        device.type == "cuda"
        and find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    )
