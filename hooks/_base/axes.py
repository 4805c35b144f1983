"""Finding time and samples among the axes of a tensor of a module that is not built in."""

from torch import Tensor


class NoSuchAxis(Exception):
    """A tensor does not have the axes that its site was said to have."""


def timed(tensor: Tensor, time_dim: int | None, steps: int) -> Tensor:
    """A view of one call's tensor with time first."""
    if time_dim is None:
        return tensor[None]
    if not -tensor.dim() <= time_dim < tensor.dim() or tensor.shape[time_dim] != steps:
        raise NoSuchAxis(
            f"its shape {list(tensor.shape)} does not have the call's timesteps on axis {time_dim}"
        )
    return tensor.movedim(time_dim, 0)


def sample_axis(dims: int, time_dim: int | None, batch_dim: int | None) -> int | None:
    """Where the samples are in one timestep's tensor of `dims` axes. None if it is one sample."""
    if batch_dim is None:
        return 0 if dims > 1 else None
    whole = dims + (time_dim is not None)
    if not -whole <= batch_dim < whole or (
        time_dim is not None and batch_dim % whole == time_dim % whole
    ):
        if dims > 1:
            raise NoSuchAxis(f"it has {whole} axes, so batch_dim {batch_dim} is not one of them")
        return None
    axis = batch_dim % whole
    return axis - (time_dim is not None and axis > time_dim % whole)


def batched(steps: Tensor, time_dim: int | None, batch_dim: int | None) -> Tensor:
    """A view of `[time, ...]` as `[time, samples, ...]`."""
    axis = sample_axis(steps.dim() - 1, time_dim, batch_dim)
    return steps[:, None] if axis is None else steps.movedim(axis + 1, 1)
