"""Compile the LRN and normalization kernels for a real GPU, and print how many loads each one's PTX has."""

import json

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sparsewire._lrn import gpu as lrn
from sparsewire.normalization import gpu as normalization


def loads(kernel, types, **constants):
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    constants = {name: value for name, value in constants.items() if name in signature}
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 80, 32))
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"].count("ld.global")


def main():
    counts = {}
    for dtype, element in normalization._ELEMENTS.items():
        types = dict.fromkeys(["x", "y", "dy", "dx"], f"*{element}")
        types |= dict.fromkeys(["weight", "beta", "knorm"], "fp32") | dict.fromkeys(["size", "period", "stride"], "i32")
        types |= dict.fromkeys(["chunks", "bounds"], "*i64") | dict.fromkeys(["squares", "norms", "rules"], "*fp64")
        types["scale"] = "*fp32"
        # A launch turns an integer argument equal to 1 into a constant, and widens one that needs 64 bits.
        ones = {tl.float32: {}, tl.bfloat16: {"stride": 1}, tl.float16: {"stride": 1, "period": 1}}[element]
        types["size"] = "i64" if element == tl.bfloat16 else "i32"
        for kernel in (lrn.forward_kernel, lrn.backward_kernel):
            counts[f"{kernel.__name__} {element}"] = loads(kernel, types, BELOW=2, ABOVE=2, RUN=4, BLOCK=128, **ones)
        for kernel in (normalization.measure, normalization.total, normalization.rewrite):
            constants = {"ELEMENT": element, "LARGEST": torch.finfo(dtype).max, "BLOCK": normalization._BLOCK}
            counts[f"{kernel.__name__} {element}"] = loads(kernel, types, **constants)
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
