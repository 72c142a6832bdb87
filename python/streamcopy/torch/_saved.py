"""A tensor that autograd has saved through our hooks."""

from typing import Any

import torch

from streamcopy._interop.torch_internals import unseen_by_dynamo, version_of


class Saved:
    """Under hooks, autograd leaves it to them to notice a change in place."""

    @unseen_by_dynamo
    def __init__(self, tensor: Any) -> None:
        is_parameter = isinstance(tensor, torch.nn.Parameter)  # It may be given other memory.
        self._tensor = tensor if is_parameter else tensor.detach()
        self._version = version_of(tensor)

    def _let_go_of_memory(self) -> None:
        """It goes on sharing the count of changes."""
        self._tensor = self._tensor.detach()
        self._tensor.data = self._tensor.new_empty(0)

    @unseen_by_dynamo
    def unpack(self) -> Any:
        if (version := version_of(self._tensor)) != self._version:
            raise RuntimeError(
                "a tensor needed for gradient computation has been modified by an inplace "
                f"operation: it is at version {version}, and was saved at version {self._version}"
            )
        return self._tensor
