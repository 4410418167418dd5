"""All of share()'s own work in a step, beside a fused AdamW step on the same model, on one thread.

Two workers take turns in one thread with no network, so a worker's time includes writing its message, and reading,
checking and applying its peer's. The inner optimizer is that same fused AdamW, whose time is taken out.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import sparsewire as sw

MODELS = {"3M": [(256, 512)] * 24, "100M": [(1024, 2048)] * 48, "500-small": [(32, 64)] * 250 + [(64,)] * 250}


class TimedAdamW(torch.optim.AdamW):
    seconds = 0.0

    def step(self, closure=None):
        started = time.perf_counter()
        super().step(closure)
        self.seconds = time.perf_counter() - started


def measure(shapes: list[tuple[int, ...]], density: float, steps: int, dtype: torch.dtype) -> tuple[float, ...]:
    """Milliseconds of AdamW and of sharing, bits for each element sent, and dense state in float32 copies."""
    models = [nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes) for _ in range(2)]

    def start(model, handler):
        return sw.share(model, TimedAdamW(model.parameters(), fused=True), density=density, handler=handler)

    with ThreadPoolExecutor(2) as pool:
        optimizers = list(pool.map(start, models, sw.ThreadHandler.group(2)))
    size = sum(parameter.numel() for parameter in models[0])
    noise = torch.randn(size + 2 * steps * 1024, dtype=dtype)
    inner, own = [], []
    for step in range(2 * steps):
        optimizer, offset = optimizers[step % 2], step * 1024
        for parameter in models[step % 2]:
            parameter.grad = noise[offset : (offset := offset + parameter.numel())].view_as(parameter)
        sent, started = optimizer.stats.bytes_sent, time.perf_counter()
        optimizer.step()
        inner.append(optimizer.optimizer.seconds)
        own.append(time.perf_counter() - started - inner[-1])
    bits = 8 * (optimizer.stats.bytes_sent - sent) / (optimizer.stats.density * size)
    state = optimizer.state_dict()["sparsewire"].values()
    copies = sum(value.nbytes for value in state if isinstance(value, torch.Tensor)) / (4 * size)
    return 1e3 * statistics.median(inner[steps:]), 1e3 * statistics.median(own[steps:]), bits, copies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--density", type=float, default=0.01)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print("| Model | AdamW, ms | share(), ms | Ratio | Bits an element sent | Extra copies |\n" + "|---" * 6 + "|")
    for name in args.models:
        steps = 36 if name == "100M" else 120  # The second half is timed, when the residuals have filled.
        inner, own, bits, copies = measure(MODELS[name], args.density, steps, getattr(torch, args.dtype))
        print(f"| {name} | {inner:.2f} | {own:.2f} | {own / inner:.2f} | {bits:.1f} | {copies:.1f} |", flush=True)


if __name__ == "__main__":
    main()
