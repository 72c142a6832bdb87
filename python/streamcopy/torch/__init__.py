"""Our additions to PyTorch. Importing it lets `torch.compile` trace `copy` and `to_device`."""

from streamcopy.torch import _operators
from streamcopy.torch._override import disable, enable, enabled
from streamcopy.torch._stager import Stager

__all__ = ["Stager", "disable", "enable", "enabled"]

_operators.register()
