"""The modes, and which mode and threshold each layer gets."""

from collections.abc import Mapping
from math import inf
from numbers import Real
from typing import NamedTuple, Self

from torch import nn

from .._enums import Named


class GradientNormalization(Named):
    """What is done to a gradient `g`, given the threshold `T` and the L2 norm of its group.

    `PER_LAYER` groups a module's own parameters; `PER_PARAM_TYPE` takes each parameter alone.
    Renormalizing gives `g / norm`, clipping by norm `g * min(1, T / norm)`, and clipping by element `clamp(g, -T, T)`.
    """

    NONE = "none"
    RENORMALIZE_L2_PER_LAYER = "renormalize_l2_per_layer"
    RENORMALIZE_L2_PER_PARAM_TYPE = "renormalize_l2_per_param_type"
    CLIP_ELEMENT_WISE_ABSOLUTE_VALUE = "clip_element_wise_absolute_value"
    CLIP_L2_PER_LAYER = "clip_l2_per_layer"
    CLIP_L2_PER_PARAM_TYPE = "clip_l2_per_param_type"


Mode = GradientNormalization | str
Override = Mode | float | tuple[Mode, float]
Overrides = Mapping[str | nn.Module | type[nn.Module], Override]


class Rule(NamedTuple):
    """A mode and threshold in the terms the kernels use."""

    per_parameter: bool
    above: float = inf  # A group with a finite norm above this...
    target: float = 1.0  # ...is rescaled to this norm.
    limit: float = inf  # Finite elements are clamped to this size.

    @classmethod
    def of(cls, mode: Mode, threshold: float) -> Self:
        modes = GradientNormalization
        mode = modes(mode)
        per_parameter = mode in (modes.RENORMALIZE_L2_PER_PARAM_TYPE, modes.CLIP_L2_PER_PARAM_TYPE)
        if mode is modes.NONE:
            return cls(per_parameter)
        if mode in (modes.RENORMALIZE_L2_PER_LAYER, modes.RENORMALIZE_L2_PER_PARAM_TYPE):
            return cls(per_parameter, above=0.0)
        if not threshold > 0:
            raise ValueError(f"{mode.name} needs a positive threshold, not {threshold!r}")
        if mode is modes.CLIP_ELEMENT_WISE_ABSOLUTE_VALUE:
            return cls(per_parameter, limit=float(threshold))
        return cls(per_parameter, above=float(threshold), target=float(threshold))


def layer_rules(model: nn.Module, mode: Mode, threshold: float, overrides: Overrides) -> dict[str, Rule]:
    """The rule of every module, by name. A module inherits what its own overrides leave unsaid from its parent."""
    modules = dict(model.named_modules())
    chosen = _by_module(model, set(modules.values()), overrides)
    settings = {"": (mode, threshold)}
    for name, module in modules.items():  # Parents come first.
        setting = settings[name.rpartition(".")[0]]
        for override in chosen.get(module, ()):
            setting = _overridden(*setting, override)
        settings[name] = setting
    rules = {setting: Rule.of(*setting) for setting in set(settings.values())}
    return {name: rules[setting] for name, setting in settings.items()}


def _by_module(model: nn.Module, modules: set[nn.Module], overrides: Overrides) -> dict[nn.Module, list[Override]]:
    """Each module's overrides, weakest first: those of its classes, then those that name it."""
    chosen: dict[nn.Module, list[Override]] = {}
    for key in sorted(overrides, key=lambda key: len(key.__mro__) if isinstance(key, type) else inf):
        if isinstance(key, type):
            matches = [module for module in modules if isinstance(module, key)]
        elif isinstance(key, str):
            try:
                matches = [model.get_submodule(key)]
            except AttributeError as error:
                raise ValueError(f"the override {key!r} names no module of the model: {error}") from None
        elif key in modules:
            matches = [key]
        else:
            raise ValueError(f"an override is keyed by a {type(key).__name__} that is not a module of the model")
        for module in matches:
            chosen.setdefault(module, []).append(overrides[key])
    return chosen


def _overridden(mode: Mode, threshold: float, override: Override) -> tuple[Mode, float]:
    match override:
        case GradientNormalization() | str():
            return override, threshold
        case Real():
            return mode, float(override)
        case (GradientNormalization() | str() as new_mode, Real() as new_threshold):
            return new_mode, float(new_threshold)
    raise TypeError(f"an override is a mode, a threshold or a (mode, threshold) pair, not {override!r}")
