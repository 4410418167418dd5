"""Local response normalization across channels, with MXNet's formula and defaults."""

from .layer import LRN, lrn, swap_lrn

__all__ = ["LRN", "lrn", "swap_lrn"]
