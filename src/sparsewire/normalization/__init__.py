"""Deeplearning4j's gradient normalization: clip or renormalize gradients, layer by layer."""

from .attach import AttachedNormalization, attach_normalization
from .gradients import normalize_gradients_
from .rules import GradientNormalization

__all__ = ["AttachedNormalization", "GradientNormalization", "attach_normalization", "normalize_gradients_"]
