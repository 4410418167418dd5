"""Reading several sources of batches as one."""

from sparsewire.data._joint import InequalityHandling, JointLoader

__all__ = ["InequalityHandling", "JointLoader"]
