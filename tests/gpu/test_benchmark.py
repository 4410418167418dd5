import math

import pytest
import torch

from benchmarks import gpu, lrn, normalization


def test_it_refuses_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu"])
    with pytest.raises(SystemExit, match="sees no CUDA device"):
        gpu.main()


def test_its_models_have_the_sizes_that_they_are_named_for():
    assert [round(sum(map(math.prod, shapes)) / 1e6) for shapes in gpu.MODELS.values()] == [124, 1011]


def test_its_table_at_a_tiny_size_on_the_cpu(monkeypatch, capsys):
    for module, name, value in [
        (gpu, "TESTS", ["tests/gpu/test_kernels.py", "-k", "rounds_to_even"]),
        (gpu, "MODELS", {"124M": [(64, 64), (64,)], "1B": [(-1,)]}),  # The second cannot be built.
        (gpu, "STEPS", 3),
        (gpu, "STEP_SECONDS", 0.001),
        (lrn, "CPU_SHAPES", [(1, 8, 2, 2)]),
        (lrn, "VARIANTS", lrn.VARIANTS[:1]),
        (normalization, "MODELS", [(2, 4)]),
        (normalization, "VARIANTS", normalization.VARIANTS[:1]),
        (torch, "compile", lambda function, **_: function),
    ]:
        monkeypatch.setattr(module, name, value)
    assert not gpu.report("cpu", "rehearsal")
    table = capsys.readouterr().out.partition("rehearsal")[2]
    for text in "2 passed", "fused AdamW, 124M", "ms shows (step", "LRN against", "Clipping against":
        assert text in table
    assert table.count("not measured") == 1
