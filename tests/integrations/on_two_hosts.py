"""Started by torchrun on each host: every example as it is, then each adapter left to join the job by itself."""

import os
import runpy
import sys
from pathlib import Path

import torch.distributed as dist

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))


def leave():
    dist.barrier()
    dist.destroy_process_group()
    del os.environ["GLOO_SOCKET_IFNAME"]


for example in sorted(EXAMPLES.glob("*.py")):
    runpy.run_path(str(example), run_name="__main__")
for name, args in (("accelerate_loop", ()), ("hf_trainer", ("again",)), ("lightning_module", ("again",))):
    leave()
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"](*args)

del os.environ["GLOO_SOCKET_IFNAME"]  # As when the framework has started a group that is not gloo's.
runpy.run_path(str(EXAMPLES / "accelerate_loop.py"))["train"]()
