"""Tells a module's time axis from how one middle position's gradient spreads along each axis."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

FEW_POSITIONS = 4
"""A module that spreads no further, as a short convolution does, is no site unless named."""
_ROUNDING = 1e-4  # of the peak. An FFT in float32 leaves 4e-8, and a scan in log space 5e-6.
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.AvgPool1d, nn.MaxPool1d)
_NORMALISATIONS = (nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)
_MAY_MIX = (
    *(nn.RNNBase, nn.MultiheadAttention, nn.Sequential),
    *(*_CHANNELS_FIRST, *_NORMALISATIONS),
)


@dataclass(frozen=True)
class Spread:
    """Where a probe arrived: the size of the input's gradient at each position of one axis.

    A probe is a gradient that enters the output at the middle position of that axis alone.
    """

    axis: int
    norms: list[float]
    rounding: float
    """The share of the peak that rounding may explain."""

    @classmethod
    def of(cls, grads: list[Tensor], axis: int) -> "Spread":
        """From the gradients that a probe sent to the inputs. On a device, this waits."""
        sizes = [grad.abs().movedim(axis, 0).flatten(1).amax(1) for grad in grads]
        rounding = max(_ROUNDING, 2 * torch.finfo(sizes[0].dtype).eps)
        return cls(axis, torch.stack(sizes).amax(0).tolist(), rounding)

    @property
    def middle(self) -> int:
        """The position of the output from which the gradient came."""
        return len(self.norms) // 2

    @property
    def is_sound(self) -> bool:
        """False if the gradient was zero or not finite, and so shows nothing."""
        return 0 < sum(self.norms) < math.inf

    @property
    def positions(self) -> list[int]:
        """The positions that got any gradient."""
        return [position for position, norm in enumerate(self.norms) if norm]

    @property
    def extent(self) -> float:
        """How many positions it spans. Infinite if it may go on beyond the sequence."""
        first, last = self.positions[0], self.positions[-1]
        if first == 0 or last == len(self.norms) - 1:
            return math.inf
        return last - first + 1

    @property
    def future(self) -> float:
        """The greatest norm after the middle as a share of the peak, or 0 if that is rounding."""
        share = max(self.norms[self.middle + 1 :], default=0) / max(self.norms)
        return share if share > self.rounding else 0.0

    @property
    def ahead(self) -> int:
        """How many positions after the middle the gradient reaches."""
        floor = self.rounding * max(self.norms)
        return max(p for p, norm in enumerate(self.norms) if norm > floor) - self.middle

    @property
    def is_centred_band(self) -> bool:
        """Whether it ends equally far on both sides of the middle, as a padded convolution does."""
        first, last = self.positions[0], self.positions[-1]
        return self.extent < math.inf and first + last == 2 * self.middle

    @property
    def strength(self) -> float:
        """The share of the gradient away from the middle. Of two equal axes, the longer wins."""
        peak = max(self.norms)
        squares = [(norm / peak) ** 2 for norm in self.norms]
        return len(squares) * (1 - squares[self.middle] / sum(squares))


def seed_probe(grad: Tensor, axis: int) -> None:
    """Overwrites an output's gradient with one that is zero but at the middle of an axis."""
    row = grad.zero_().select(axis, grad.shape[axis] // 2)
    # Not constant, which a normalisation would cancel. Not random, which would use a generator.
    counted = torch.arange(1, row.numel() + 1, device=grad.device, dtype=torch.float32)
    row.copy_((counted.square() * 0.37).sin().view(row.shape))


def may_mix(module: nn.Module) -> bool:
    """False for torch's layers that are known to treat each position alone, or to hold others."""
    return isinstance(module, _MAY_MIX) or not type(module).__module__.startswith("torch.nn.")


def is_normalisation(module: nn.Module) -> bool:
    """Whether it normalises over time. It may then read the future, but has no memory."""
    return isinstance(module, _NORMALISATIONS)


def known_time_axis(module: nn.Module, dims: int) -> int | None:
    """The time axis of one of torch's own layers, whose output has `dims` axes."""
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return int(module.batch_first and dims == 3)
    if isinstance(module, (*_CHANNELS_FIRST, *_NORMALISATIONS)):
        return 2 if dims == 3 else dims  # the latter is no axis: it has no time
    return None


def along_time(spreads: list[Spread], module: nn.Module, shape: tuple[int, ...]) -> Spread | None:
    """The spread along the time axis, if one of them is that.

    A linear layer spreads over all features, and a normalisation over all samples. So a spread
    that goes only back, or that is a narrow band, is the surest sign of time.
    """
    spreads = [each for each in spreads if each.is_sound and len(each.positions) > 1]
    for spread in spreads:
        if not spread.future and (spread.axis < 2 or len(spread.positions) > FEW_POSITIONS):
            return spread
    if len(shape) != 3:
        return None
    for spread in spreads:
        if spread.is_centred_band:
            return spread
    axes = (2,) if _has_channels_first(module, shape) else (0, 1)
    leading = [spread for spread in spreads if spread.axis in axes]
    return max(leading, key=lambda spread: spread.strength, default=None)


def _has_channels_first(module: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether a convolution inside a module shows that it works on `[batch, channels, time]`."""
    sizes = {inner.out_channels for inner in module.modules() if isinstance(inner, nn.Conv1d)}
    sizes |= {inner.num_features for inner in module.modules() if isinstance(inner, nn.BatchNorm1d)}
    return shape[1] in sizes and shape[2] not in sizes
