import copy
import io
import math
import random
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import local_response_norm
from torch.testing import assert_close

from sparsewire._lrn import LRN, lrn, op, plain, swap_lrn
from sparsewire._lrn.power import powers

GOLDEN = Path(__file__).parents[3] / "shared" / "reference" / "lrn_mxnet.npz"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def ours(x, *settings):
    return lrn(x, *settings, allow_even=True)


def torchs(x, *settings):
    return local_response_norm(x.contiguous().unsqueeze(-1), *settings).squeeze(-1)


def both_ways(function, x, dy, *settings):
    x = x.detach().requires_grad_()
    y = function(x, *settings)
    return y.detach(), *torch.autograd.grad(y, x, dy)


def check(x, *settings, reference=plain.forward):
    """Compare with autograd through `reference` in float64, and return the results."""
    dy = torch.randn(x.shape).to(x)
    y, dx = both_ways(ours, x, dy, *settings)
    want_y, want_dx = both_ways(reference, x.cpu().double(), dy.cpu().double(), *settings)
    rtol = {torch.float32: 5e-6, torch.float64: 1e-13}.get(x.dtype, torch.finfo(x.dtype).eps)
    assert y.dtype == dx.dtype == x.dtype
    assert_close(y.cpu().double(), want_y, rtol=rtol, atol=torch.finfo(x.dtype).tiny)
    assert_close(dx.cpu().double(), want_dx, rtol=rtol, atol=rtol * want_dx.abs().max())
    return y, dx


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_mxnet_golden_cases(layout):
    if not GOLDEN.exists():
        pytest.skip("needs the reference data")
    data = np.load(GOLDEN)
    assert len(data["cases"]) == 24
    for name in data["cases"]:
        x, y, dy, dx = (torch.from_numpy(data[f"{name}.{part}"]) for part in ("x", "y", "dy", "dx"))
        keys = ["nsize"] if name.startswith("defaults") else ["nsize", "alpha", "beta", "knorm"]
        got_y, got_dx = both_ways(lrn, layout(x), dy, *(data[f"{name}.{key}"].item() for key in keys))
        assert_close(got_y, y, rtol=1e-5, atol=0, msg=name)
        assert_close(got_dx, dx, rtol=1e-5, atol=1e-5 * dx.abs().max(), msg=name)


@pytest.mark.parametrize("nsize", [1, 2, 3, 4, 5, 8, 21])
def test_torchs_own_function_agrees(nsize, device):
    check(torch.randn(2, 7, 3, 2, device=device) * 3, nsize, 0.4, 0.6, 1.5, reference=torchs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("shape", [(3, 9), (2, 1, 5), (2, 6, 3, 5), (2, 4, 2, 3, 2)])
def test_ranks_layouts_and_dtypes(shape, layout, dtype, device):
    x = layout(torch.randn(shape, device=device).mul(300).to(dtype))  # Its squares overflow float16.
    y, dx = check(x, 3, 1e-3, 0.75, 2.0)
    assert y.stride() == dx.stride() == x.stride()


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(("channels", "nsize"), [(32, 5), (35, 4), (17, 11)])
def test_channels_that_fill_several_runs(channels, nsize, layout, device):
    check(layout(torch.randn(3, channels, 5, 5, device=device) * 3), nsize, 0.4, 0.6, 1.5)


def test_random_shapes_across_segments_and_blocks():
    rng = random.Random(0)
    for _ in range(150):
        channels, inner = rng.choice([(rng.randint(1, 40), rng.randint(1, 130)), (3, 1100), (1030, 1), (32, 32)])
        x = rng.choice([torch.Tensor.contiguous, channels_last])(torch.randn(rng.randint(1, 5), channels, inner) * 4)
        check(x, rng.randint(1, 14), rng.random(), rng.uniform(-1, 2.5), rng.uniform(0.01, 3))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_a_spike_or_nan_stays_within_its_window(layout, device):
    x = torch.randn(2, 13, 7, 7, device=device) / 100
    x[:, 4] = 1e7
    check(layout(x), 5, 1.0, 0.75, 1e-3)
    x[0, -1, -1, -1] = x[1, 0, 0, 0] = math.nan
    y, dx = both_ways(lrn, layout(x), torch.ones_like(x), 3)
    assert (y.isnan().sum(), dx.isnan().sum()) == (4, 6)


def test_views_expanded_gradients_and_empty_inputs(device):
    base = torch.randn(4, 10, 6, 5, device=device)
    for x in (
        base[1:3, ::2, 1:],
        base.transpose(2, 3),
        base.transpose(0, 1),
        base[:1].expand(2, -1, -1, -1),
        base[1:2],
    ):
        check(x[:2], 3, 0.5, 0.75, 2.0)
    ones = torch.ones((), device=device).expand_as(base)
    assert_close(both_ways(lrn, base, ones, 3, 0.5), both_ways(torchs, base, ones, 3, 0.5, 0.75, 2))
    for shape in [(0, 3, 2), (2, 0, 2), (2, 3, 0)]:
        empty = torch.empty(shape, device=device)
        assert [result.shape for result in both_ways(lrn, empty, empty, 3)] == [shape, shape]


def test_a_window_of_any_width_costs_no_more_than_the_channels(device):
    x = torch.randn(2, 3, 4, device=device)
    assert_close(lrn(x, 10**9 + 1, 1e9), x / (2 + x.square().sum(1, keepdim=True)) ** 0.75)


@pytest.mark.parametrize("settings", [(3, 1, 0.5, 0), (3, 1, 0, 0), (3, -1, 2, 1), (3, -1, 0.5, 1), (3, 1, 40, 1)])
def test_unusual_settings_follow_torch(settings, device):
    x = torch.tensor([[0, 0, 0, 1, -2, 0.5, 0, 30.0]], device=device)
    assert_close(lrn(x, *settings), torchs(x, *settings), equal_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_are_accurate_over_the_whole_range(dtype):
    compiled = numba.njit(lambda bases, exponent, results: powers(bases, exponent, results))
    info = np.finfo(dtype)
    for exponent in (-0.75, -0.6, -1.7, 0.0, 0.3, -3.0):
        span = (info.maxexp - 4) / max(abs(exponent), 1)
        bases = np.exp2(np.random.default_rng(0).uniform(-span, span, 20000)).astype(dtype)
        compiled(bases, exponent, results := np.empty_like(bases))
        np.testing.assert_allclose(results, bases.astype(np.float64) ** exponent, rtol=4 * info.eps)


def test_the_result_does_not_depend_on_the_thread_count():
    x, threads, results = torch.randn(5, 64, 60, 60), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(both_ways(lrn, x, x, 5, 0.5))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)
    assert_close(results[1], both_ways(plain.forward, x, x, 5, 0.5, 0.75, 2.0))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last, lambda x: x[:, ::2]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(layout, dtype):
    x = layout(torch.randn(2, 6, 3, 4, dtype=dtype))
    torch.library.opcheck(op.backward_op, (x, torch.randn(x.shape, dtype=dtype), 3, 0.5, 0.6, 2.0))
    torch.library.opcheck(op.forward_op, (x.requires_grad_(), 3, 0.5, 0.6, 2.0))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("nsize", [3, 4, 11])
def test_gradcheck(nsize, layout):
    arguments = (layout(torch.randn(2, 4, 2, 2, dtype=torch.float64)).requires_grad_(), nsize, 0.7, 0.6, 1.5)
    assert gradcheck(ours, arguments, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, arguments)


def test_per_sample_gradients_with_torch_func():
    x = torch.randn(3, 5, 2)
    gradients = torch.func.vmap(torch.func.grad(lambda sample: lrn(sample[None], 3, 0.5).sum()))(x)
    assert_close(gradients, both_ways(lrn, x, torch.ones_like(x), 3, 0.5)[1])


def test_torch_compile_keeps_the_operator_in_one_graph():
    layer = LRN(3, 0.5)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for x in (torch.randn(2, 5, 3, 4), torch.randn(3, 7, 4, 2), channels_last(torch.randn(2, 5, 3, 4))):
        assert_close(both_ways(compiled, x, x), both_ways(layer, x, x), rtol=0, atol=0)
    assert op.forward_op in [node.target for node in torch.export.export(layer, (x,)).graph.nodes]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing():
    layer, x = LRN(3, 0.5), torch.randn(2, 5, 3)
    torch.jit.save(torch.jit.trace(layer, torch.ones(1, 2, 2)), saved := io.BytesIO())
    for traced in (torch.fx.symbolic_trace(layer), torch.jit.load(io.BytesIO(saved.getvalue()))):
        assert torch.equal(traced(x), layer(x))


@pytest.mark.parametrize("compile", [False, True])
def test_autocast_gives_float32_as_torch_does(compile):
    model = nn.Sequential(nn.Conv2d(2, 6, 1), LRN(3, 0.5))
    x = torch.randn(2, 2, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y = (torch.compile(model, fullgraph=True, backend="aot_eager") if compile else model)(x)
        expected = local_response_norm(model[0](x), 3, 0.5, k=2)
    assert_close(y, expected, rtol=1e-2, atol=0)
    gradients = [torch.autograd.grad(result.square().sum(), model[0].weight) for result in (y, expected)]
    assert_close(*gradients, rtol=2e-2, atol=0.1)


def test_out():
    x = torch.randn(2, 5, 3, 3)
    y, dx = both_ways(lrn, x, x, 3, 0.5)
    for out in (torch.empty_like(x), channels_last(x), torch.empty(2, 10, 3, 3)[:, ::2]):
        assert lrn(x, 3, 0.5, out=out) is out
        assert torch.equal(out, y)

    def in_place(x):
        x = x.clone()
        return lrn(x, 3, 0.5, out=x)

    assert torch.equal(in_place(x), y)
    assert_close(both_ways(in_place, x, x), (y, dx))


def test_inference_mode_and_other_devices():
    x = torch.randn(2, 5, 3)
    with torch.inference_mode():
        y = lrn(x.clone(), 3)
    assert torch.equal(y, lrn(x, 3))
    meta = x.to("meta", torch.float16)
    assert [(t.shape, t.dtype, t.is_meta) for t in both_ways(lrn, meta, meta, 3)] == [(x.shape, meta.dtype, True)] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lrn(x, 4), ValueError, "must be odd"),
        (lambda x: LRN(4), ValueError, "must be odd"),
        (lambda x: lrn(x, -1), ValueError, "positive integer"),
        (lambda x: lrn(x, 2.5), ValueError, "positive integer"),
        (lambda x: lrn(x[0], 3), ValueError, "axis 1"),
        (lambda x: lrn(x.long(), 3), TypeError, "floating-point"),
        (lambda x: lrn(x, 3, out=x[None]), ValueError, "out has shape"),
        (lambda x: lrn(x, 3, out=x.long()), TypeError, "floating-point"),
        (lambda x: op.backward_op(x, x[:1], 3, 1.0, 1.0, 1.0), ValueError, "the gradient is"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))


def test_the_swap_keeps_results_hooks_and_state():
    class Doubled(nn.LocalResponseNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.LocalResponseNorm(4, 0.9, 0.6, 1.5)
    model = nn.Sequential(nn.Conv2d(2, 7, 1), shared, nn.Sequential(nn.LocalResponseNorm(5, 2), shared), Doubled(3))
    shared.register_forward_hook(lambda module, inputs, output: output + 1)
    original = copy.deepcopy(model.eval())
    assert swap_lrn(model) is model
    assert [type(layer) for layer in (model[1], *model[2], model[3])] == [LRN, LRN, LRN, Doubled]
    assert not model[1].training
    assert repr(model[1]) == "LRN(4, alpha=0.9, beta=0.6, knorm=1.5, allow_even=True)"
    model.load_state_dict(original.state_dict())
    x, dy = torch.randn(2, 2, 3, 3), torch.randn(2, 7, 3, 3)
    assert_close(both_ways(model, x, dy), both_ways(original, x, dy))
    assert_close(swap_lrn(nn.LocalResponseNorm(2, 0.5))(input=dy), local_response_norm(dy, 2, 0.5))
