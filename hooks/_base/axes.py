"""Finds the time axis and the sample axis in the tensors of a module that is not built in."""

from torch import Tensor


class NoSuchAxis(Exception):
    """A tensor lacks the `time_dim` or `batch_dim` axis that the user gave for its site."""


def timed(tensor: Tensor, time_dim: int | None, steps: int) -> Tensor:
    """A view of one call's tensor with time first. With no `time_dim`, it is one timestep."""
    if time_dim is None:
        return tensor[None]
    if not -tensor.dim() <= time_dim < tensor.dim() or tensor.shape[time_dim] != steps:
        raise NoSuchAxis(
            f"its shape {list(tensor.shape)} does not have the call's timesteps on axis {time_dim}"
        )
    return tensor.movedim(time_dim, 0)


def sample_axis(dims: int, time_dim: int | None, batch_dim: int | None) -> int | None:
    """The axis of the samples in one timestep's tensor, which has `dims` axes.

    `time_dim` and `batch_dim` count the axes of the whole call's tensor. None means that the
    timestep is a single sample, as an unbatched vector is.
    """
    if batch_dim is None:
        if dims > 1:
            return 0
        return None
    call_dims = dims
    if time_dim is not None:
        call_dims += 1
    if -call_dims <= batch_dim < call_dims:
        axis = batch_dim % call_dims
        if time_dim is None or axis < time_dim % call_dims:
            return axis
        if axis > time_dim % call_dims:
            return axis - 1  # the time axis before it is gone
    if dims > 1:
        raise NoSuchAxis(f"it has {call_dims} axes, so batch_dim {batch_dim} is not one of them")
    return None


def batched(steps: Tensor, time_dim: int | None, batch_dim: int | None) -> Tensor:
    """A view of `[time, ...]` as `[time, samples, ...]`."""
    axis = sample_axis(steps.dim() - 1, time_dim, batch_dim)
    if axis is None:
        return steps[:, None]
    return steps.movedim(axis + 1, 1)
