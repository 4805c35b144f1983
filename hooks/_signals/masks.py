"""Small operations on the masks that say which samples have a gradient."""

import numpy as np
import torch
from torch import Tensor

from .._base.devices import as_array
from .._base.private import readable


def nonzero(rows: Tensor, lead: int) -> Tensor:
    """Whether anything past the first `lead` axes is not zero. NaN counts."""
    flat = rows if rows.dim() == lead + 1 else rows.unsqueeze(-1).flatten(lead)
    if not flat.shape[-1]:
        return flat.new_zeros(flat.shape[:-1], dtype=torch.bool)
    if not readable(flat):
        return flat.any(-1)
    if flat.dtype in (torch.float32, torch.float64):
        first = np.asarray(as_array(flat)[..., 0] != 0)  # numpy starts more quickly
        if first.all():
            return torch.from_numpy(first)
    if flat.is_complex():
        flat = flat.abs()
    return (flat.amax(-1) != 0) | (flat.amin(-1) != 0)  # on the CPU, quicker than `any`


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cuts an axis, or pads it with zeros: a batch is taken to shrink or grow at its end."""
    missing = size - tensor.shape[axis]
    if missing <= 0:
        return tensor.narrow(axis, 0, size)
    shape = (*tensor.shape[:axis], missing, *tensor.shape[axis + 1 :])
    return torch.cat((tensor, tensor.new_zeros(shape)), axis)


def stacked(tensors: list[Tensor]) -> Tensor:
    """`torch.stack` for tensors of one shape, without its view of each, which takes 1 µs."""
    first = tensors[0]
    if not first.dim() or not first.numel() or first.layout is not torch.strided:
        return torch.stack(tensors)
    return torch.unflatten(torch.cat(tensors), 0, (len(tensors), -1))
