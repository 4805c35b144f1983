"""Reading the user's tensors with numpy."""

from typing import Any

from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A numpy view of a real tensor in host memory.

    `Tensor.numpy` would forbid for good that its storage is resized, which FSDP and offloading do.
    """
    return from_dlpack(to_dlpack(tensor.detach().resolve_neg())).numpy()
