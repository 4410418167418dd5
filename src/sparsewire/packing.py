"""Nested state as bytes, with no pickle: the structure is JSON and the tensors are safetensors."""

import json
from collections import Counter
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

_STRUCTURE = "structure"
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"counter": Counter, "dict": dict}  # MultiStepLR keeps its milestones in a Counter.


def pack(tree: Any) -> bytes:
    """Serialize dicts, lists and tuples of tensors, numbers, strings and None."""
    tensors: dict[str, torch.Tensor] = {}

    def describe(node: Any) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, torch.Tensor):
            if node.is_sparse:
                node = node.coalesce()
                return {"sparse": [describe(node.indices()), describe(node.values()), list(node.shape)]}
            key = str(len(tensors))
            tensors[key] = node.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": key}
        for kind, sequence in _SEQUENCES.items():
            if isinstance(node, sequence):
                return {kind: [describe(item) for item in node]}
        for kind, mapping in _MAPPINGS.items():
            if isinstance(node, mapping):
                return {kind: [[describe(key), describe(value)] for key, value in node.items()]}
        raise TypeError(f"cannot store a {type(node).__name__}: state must be tensors, numbers, strings and containers")

    structure = bytearray(json.dumps(describe(tree)).encode())
    return safetensors.torch.save({**tensors, _STRUCTURE: torch.frombuffer(structure, dtype=torch.uint8)})


def unpack(data: bytes) -> Any:
    """The inverse of `pack`, with tensors on the CPU. Raises ValueError for anything that `pack` did not write."""

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "tensor":
            return tensors[content]
        if kind == "sparse":
            return torch.sparse_coo_tensor(build(content[0]), build(content[1]), content[2], check_invariants=True)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](build(item) for item in content)
        return _MAPPINGS[kind]({build(key): build(value) for key, value in content})

    try:
        tensors = safetensors.torch.load(data)
        return build(json.loads(tensors[_STRUCTURE].numpy().tobytes()))
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"damaged state: {error}") from error
