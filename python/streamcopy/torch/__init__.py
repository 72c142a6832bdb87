"""Our additions to PyTorch. Importing it lets `torch.compile` trace `copy` and `to_device`."""

from streamcopy._interop.torch_copies import fast_copies
from streamcopy.torch import _operators
from streamcopy.torch._activations import offload_activations
from streamcopy.torch._offload import Offload, offload
from streamcopy.torch._override import disable, enable, enabled
from streamcopy.torch._sleep import Asleep, sleep
from streamcopy.torch._stager import Stager

__all__ = [
    "Asleep",
    "Offload",
    "Stager",
    "disable",
    "enable",
    "enabled",
    "fast_copies",
    "offload",
    "offload_activations",
    "sleep",
]

_operators.register()
