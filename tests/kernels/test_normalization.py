import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsewire.normalization import GradientNormalization as Mode
from sparsewire.normalization import gradients, normalize_gradients_
from sparsewire.normalization.table import CHUNK

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def holding(*layers, device="cpu"):
    """A model with one layer for each list of gradients."""
    model = nn.ModuleList(nn.ParameterList(torch.zeros(g.shape, dtype=g.dtype) for g in grads) for grads in layers)
    for parameter, grad in zip(model.to(device).parameters(), (g for grads in layers for g in grads), strict=True):
        parameter.grad = grad.to(device, copy=True)
    return model


def grads_of(model):
    return [parameter.grad.cpu() for parameter in model.parameters()]


def deeplearning4j(layers, mode, threshold):
    """The original's formulas in float64: the new gradients, and the norms."""
    groups = [[g] for grads in layers for g in grads] if "PARAM_TYPE" in mode.name else layers
    results, norms = [], []
    for group in groups:
        norms.append(norm := math.hypot(*(value for g in group for value in g.flatten().tolist())))
        for grad in group:
            new = grad.double()
            if "ELEMENT" in mode.name:
                new = new.clamp(-threshold, threshold)
            elif "RENORMALIZE" in mode.name:
                new = new / (norm or 1e-5)
            elif "CLIP" in mode.name and norm > threshold:
                new = new / norm * threshold
            results.append(new.to(grad.dtype))
    return results, norms


def check(layers, mode, threshold, device):
    model = holding(*layers, device=device)
    norms = normalize_gradients_(model, mode, threshold)
    expected, expected_norms = deeplearning4j(layers, mode, threshold)
    assert [float(norm) for norm in norms.values()] == pytest.approx(expected_norms, rel=1e-12, abs=0)
    for got, want in zip(grads_of(model), expected, strict=True):
        info = torch.finfo(got.dtype)
        assert_close(got, want, rtol=max(info.eps, 1e-12), atol=info.tiny * info.eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", Mode)
def test_modes_match_the_original(mode, dtype, device):
    layers = [[torch.randn(7, 5) * size, torch.randn(7) * size] for size in (0.01, 3, 0)]
    layers.append([torch.empty(0, 3), torch.tensor(-4.0)])
    check([[grad.to(dtype) for grad in grads] for grads in layers], mode, 0.7, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [Mode.RENORMALIZE_L2_PER_LAYER, Mode.CLIP_L2_PER_PARAM_TYPE])
def test_huge_and_tiny_gradients(mode, dtype, device):
    info = torch.finfo(dtype)
    huge = info.max / (100 if dtype == torch.float64 else 1)  # The reference's norm must itself fit in float64.
    layers = [[((torch.rand(n).double() + 1) / 2 * size).to(dtype) for n in (300, 5)] for size in (huge, 2 * info.tiny)]
    check(layers, mode, 0.25, device)


def test_long_tensors_layouts_and_mixed_dtypes(device):
    layers = [
        [torch.randn(2 * CHUNK + 3), torch.empty(0), torch.randn(CHUNK)],
        [torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last), torch.randn(3, 5).T],
        [torch.randn(9).half(), torch.randn(9)],
        [torch.randn(9).bfloat16()],
    ]
    check(layers, Mode.CLIP_L2_PER_LAYER, 1.0, device)


def test_a_view_with_gaps_leaves_its_neighbours_alone(device):
    buffer = torch.full((4, 2), 3.0, device=device)
    model = holding([torch.zeros(4)], device=device)
    model[0][0].grad = buffer[:, 0]
    normalize_gradients_(model, "RenormalizeL2PerLayer")
    assert buffer.tolist() == [[0.5, 3.0]] * 4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize(
    "mode", [Mode.RENORMALIZE_L2_PER_LAYER, Mode.CLIP_L2_PER_LAYER, "ClipElementWiseAbsoluteValue"]
)
def test_non_finite_groups_are_left_alone(mode, bad, dtype, device):
    model = holding([torch.tensor([-bad, 5.0], dtype=dtype)], [torch.tensor([5.0], dtype=dtype)], device=device)
    norms = normalize_gradients_(model, mode)
    neighbour = 1.0 if isinstance(mode, str) else 5.0
    assert_close(torch.cat(grads_of(model)), torch.tensor([-bad, neighbour, 1.0], dtype=dtype), equal_nan=True)
    assert [float(norm) for norm in norms.values()] == pytest.approx([bad, 5.0], nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loss_scale_is_kept_and_cannot_overflow(dtype, device):
    model = holding([torch.tensor([-8.0], dtype=dtype)], [torch.tensor([4.0, 64.0], dtype=dtype)], device=device)
    overrides = {"1": ("ClipElementWiseAbsoluteValue", 2.0**-13)}
    norms = gradients.normalize_(model, "RenormalizeL2PerLayer", 1.0, overrides, scale=torch.tensor([2.0**17]))
    assert float(norms["0"]) == 2.0**-14
    assert torch.cat(grads_of(model)).tolist() == [-min(2.0**17, torch.finfo(dtype).max), 4.0, 16.0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_is_read_and_rounded_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()]
    for factor in (0.5, 0.8125, 3 * 2.0**-11):  # Their products are exact in float32.
        model = holding([values])
        threshold = float(normalize_gradients_(model, Mode.NONE)["0"]) * factor
        norm = normalize_gradients_(model, Mode.CLIP_L2_PER_LAYER, threshold)["0"]
        assert_close(norm, values.double().norm())
        assert torch.equal(model[0][0].grad, (values.float() * factor).to(dtype))


def test_the_result_does_not_depend_on_the_thread_count():
    layers = [[torch.randn(chunks * CHUNK), torch.randn(5)] for chunks in (33, 70, 33)]  # One is shared out.
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            model = holding(*layers)
            results.append((normalize_gradients_(model, Mode.CLIP_L2_PER_LAYER), grads_of(model)))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)
    assert [float(grad.double().norm()) for grad in results[0][1][::2]] == pytest.approx([1, 1, 1], rel=1e-5)


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("indices", [[1, 1, 1, 4], []])
def test_sparse_gradients_match_dense_ones(mode, indices, device):
    models = [nn.Embedding(6, 3, sparse=sparse, device=device) for sparse in (True, False)]
    weights = torch.randn(len(indices), 3, device=device)
    for model in models:
        (model(torch.tensor(indices, dtype=torch.long, device=device)) * weights).sum().backward()
    assert_close(*(normalize_gradients_(model, mode, 0.5) for model in models))
    assert models[0].weight.grad.is_sparse
    assert_close(models[0].weight.grad.to_dense(), models[1].weight.grad)


def test_complex_gradients():
    model = holding([torch.tensor([3 + 4j])], [torch.tensor([0j])])
    model[1][0].grad = torch.tensor([3 + 4j]).conj()
    normalize_gradients_(model, Mode.CLIP_L2_PER_LAYER)
    assert_close(torch.cat(grads_of(model)), torch.tensor([0.6 + 0.8j, 0.6 - 0.8j]))


def test_layers_are_own_parameters_and_tied_ones_count_once():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 2))
    model.gain = nn.Parameter(torch.ones(9))
    model[2].weight = model[0].weight
    for parameter in (model.gain, model[0].weight, model[2].bias):
        parameter.grad = torch.ones_like(parameter)
    twin = copy.deepcopy(model)
    norms = normalize_gradients_(model, Mode.CLIP_L2_PER_LAYER, 0.5)
    assert {name: float(norm) for name, norm in norms.items()} == {"": 3, "0": 2, "2": math.sqrt(2)}
    assert model[2].weight.grad.unique().tolist() == [0.25]
    assert list(normalize_gradients_(model, Mode.CLIP_L2_PER_PARAM_TYPE)) == ["gain", "0.weight", "2.bias"]
    assert model[3].weight.grad is None
    assert normalize_gradients_(twin, Mode.CLIP_L2_PER_LAYER) == {}


def test_the_innermost_and_most_specific_override_wins():
    def layer():
        return nn.Linear(1, 1, bias=False)

    model = nn.Sequential(layer(), nn.Sequential(layer(), layer(), nn.PReLU(), nn.PReLU()), layer())
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 10)
    overrides = {"1.3": 4, "1": 2, model[1][1]: "None", nn.PReLU: 3, "2": (Mode.CLIP_L2_PER_PARAM_TYPE, 5)}
    norms = normalize_gradients_(model, Mode.CLIP_L2_PER_LAYER, overrides=overrides)
    assert [grad.item() for grad in grads_of(model)] == [1, 2, 10, 3, 4, 5]
    assert list(norms) == ["0", "1.0", "1.1", "1.2", "1.3", "2.weight"]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"mode": "clip"}, ValueError, "CLIP_L2_PER_LAYER"),
        ({"threshold": 0}, ValueError, "positive threshold"),
        ({"threshold": math.nan}, ValueError, "positive threshold"),
        ({"overrides": {"1": -1}}, ValueError, "positive threshold"),
        ({"overrides": {"head": 1}}, ValueError, "'head' names no module"),
        ({"overrides": {nn.ReLU(): 1}}, ValueError, "not a module of the model"),
        ({"overrides": {"1": (1, "none")}}, TypeError, "pair"),
        ({"model": []}, TypeError, "pass the module"),
    ],
)
def test_bad_settings_change_nothing(settings, error, message):
    model = holding([torch.tensor([5.0])], [torch.tensor([5.0])])
    with pytest.raises(error, match=message):
        normalize_gradients_(**{"model": model, "mode": Mode.CLIP_L2_PER_LAYER, **settings})
    assert torch.cat(grads_of(model)).tolist() == [5, 5]


def test_autograd_notices_the_change():
    model = holding([torch.tensor([5.0])])
    product = model[0][0] * model[0][0].grad
    normalize_gradients_(model, Mode.CLIP_L2_PER_LAYER)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("mode", Mode)
def test_the_plain_definition_reads_no_value_on_the_host(mode):
    norms = normalize_gradients_(holding([torch.ones(3), torch.ones(2)], device="meta"), mode)
    assert {norm.device.type for norm in norms.values()} == {"meta"}
