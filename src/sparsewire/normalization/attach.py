"""Normalization as a part of every optimizer step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .gradients import normalize_
from .rules import Mode, Overrides


class AttachedNormalization:
    """What `attach_normalization` returns. `norms` holds the unscaled norms of the latest step."""

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, mode: Mode, threshold: float, overrides: Overrides | None
    ) -> None:
        self._settings = (model, mode, threshold, dict(overrides or {}))
        self.norms = normalize_(*self._settings, only=())  # Bad settings fail here, not in the first step.
        if _parameter_ids(optimizer).isdisjoint(map(id, model.parameters())):
            raise ValueError("the optimizer holds none of the model's parameters")
        self._hook = optimizer.register_step_pre_hook(self._before_step)

    def remove(self) -> None:
        """Stop normalizing."""
        self._hook.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if kwargs.get("closure") is not None:
            kwargs = {**kwargs, "closure": self._after(kwargs["closure"], optimizer)}
        elif len(args) > 1 and callable(args[1]):  # args[0] is the optimizer.
            args = (args[0], self._after(args[1], optimizer), *args[2:])
        else:
            self._normalize(optimizer)
        return args, kwargs

    def _after(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        def normalizing_closure() -> Any:
            loss = closure()
            self._normalize(optimizer)
            return loss

        return normalizing_closure

    def _normalize(self, optimizer: Optimizer) -> None:
        # GradScaler sets `grad_scale` on an optimizer that unscales for itself, and then leaves the gradients scaled.
        scale: Tensor | None = getattr(optimizer, "grad_scale", None)
        self.norms = normalize_(*self._settings, only=_parameter_ids(optimizer), scale=scale)


def attach_normalization(
    optimizer: Optimizer, model: nn.Module, mode: Mode, threshold: float = 1.0, *, overrides: Overrides | None = None
) -> AttachedNormalization:
    """Run `normalize_gradients_` in every `optimizer.step()`, on the parameters that this optimizer holds.

    With a closure it runs after each evaluation. Under a `GradScaler` the threshold applies to the unscaled gradients,
    whether or not `unscale_` was called. It adds nothing to the optimizer's `state_dict()`.
    """
    return AttachedNormalization(optimizer, model, mode, threshold, overrides)


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
