"""Sort a model's gradients into groups, and hand each group to the fastest code that can take it."""

from collections.abc import Callable, Container
from functools import cache

import torch
from torch import Tensor, nn

from .._gpu import runs_triton
from . import cpu, plain
from .rules import Mode, Overrides, Rule, layer_rules
from .table import Group, Table, tabulable


def normalize_gradients_(
    model: nn.Module, mode: Mode, threshold: float = 1.0, *, overrides: Overrides | None = None
) -> dict[str, Tensor]:
    """Clip or renormalize the model's gradients in place. Call it between `backward()` and `optimizer.step()`.

    A layer is a module's own parameters, and a tied parameter belongs to the first module that holds it. Zero gradients
    stay zero. A group whose norm is not finite is left as it is, so that a `GradScaler` still sees the overflow; when
    clipping by element, the group is the element.

    Args:
        model: The module whose parameters hold the gradients.
        mode: A `GradientNormalization`, or its name.
        threshold: The largest norm or element that the clipping modes let through.
        overrides: A mode, a threshold or a `(mode, threshold)` pair for a module and all inside it, keyed by the
            module, its name or its class.

    Returns:
        The L2 norms before any change, as scalars on the gradients' device. The keys are layer names, or parameter
        names under a `PER_PARAM_TYPE` mode. Those with no gradient are left out.
    """
    return normalize_(model, mode, threshold, overrides)


@torch.compiler.disable
@torch.no_grad()
def normalize_(
    model: nn.Module,
    mode: Mode,
    threshold: float,
    overrides: Overrides | None,
    only: Container[int] | None = None,
    scale: Tensor | None = None,
) -> dict[str, Tensor]:
    """`normalize_gradients_` for the parameters whose ids are in `only`; gradients are and stay scaled by `scale`."""
    groups = _groups(model, mode, threshold, overrides, only)
    norms: dict[str, Tensor] = {}
    batches: dict[tuple[torch.device, torch.dtype], dict[str, Group]] = {}
    for name, group in groups.items():
        kinds = {(grad.device, grad.dtype) if tabulable(grad) else None for grad in group.grads}
        if len(kinds) == 1 and (kind := kinds.pop()) and _kernels(kind[0]):
            batches.setdefault(kind, {})[name] = group
        else:
            norms[name] = plain.normalize_(*group, _loss_scale(scale, group.grads[0].device))
    for (device, _), batch in batches.items():
        run = _kernels(device)
        assert run is not None
        norms.update(zip(batch, run(Table.of(list(batch.values())), _loss_scale(scale, device)).unbind(), strict=True))
        torch.autograd.graph.increment_version([grad for group in batch.values() for grad in group.grads])
    return {name: norms[name] for name in groups}


def _groups(
    model: nn.Module, mode: Mode, threshold: float, overrides: Overrides | None, only: Container[int] | None
) -> dict[str, Group]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"layers are found from the model, so pass the module itself, not a {type(model).__name__}")
    default = Rule.of(mode, threshold)
    rules = layer_rules(model, mode, threshold, overrides) if overrides else {}
    groups: dict[str, Group] = {}
    for name, parameter in model.named_parameters():
        grad = parameter.grad
        if grad is None or (only is not None and id(parameter) not in only):
            continue
        if grad.layout is not torch.strided:
            if grad.is_sparse:  # Entries for the same index must be added before they are measured or clamped.
                grad = parameter.grad = grad.coalesce()
            grad = grad.values()
        if grad.is_complex():
            grad = torch.view_as_real(grad.conj() if grad.is_conj() else grad)
        layer = name.rpartition(".")[0]
        rule = rules.get(layer, default)
        key = name if rule.per_parameter else layer
        if key in groups:
            groups[key].grads.append(grad)
        else:
            groups[key] = Group([grad], rule)
    return groups


def _loss_scale(scale: Tensor | None, device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device) if scale is None else scale.reshape(()).to(device)


@cache
def _kernels(device: torch.device) -> Callable[[Table, Tensor], Tensor] | None:
    if runs_triton(device):
        from . import gpu

        return gpu.normalize_
    return cpu.normalize_ if device.type == "cpu" else None
