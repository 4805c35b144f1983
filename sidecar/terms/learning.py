"""The detail of a `learning` event: what one check saw of a model's loss and parameters."""

from typing import Literal

from msgspec import Struct, field

LossKind = Literal["classes", "binary", "regression", "ctc", "other"]
"""`other` is a loss whose targets are not known, such as a policy's."""


class Loss(Struct, omit_defaults=True):
    """The loss of one backward pass. All its numbers have the loss scale divided out."""

    kind: LossKind = "other"
    is_whole: bool = False
    """The loss is made of terms of this kind alone, or of those and penalties on weights."""
    value: float | None = None
    part: float | None = None
    """What the terms that were measured add to `value`."""
    baseline: float | None = None
    """What they would add if the model predicted the best constant."""
    is_sampled: bool = False
    """Only a few of many terms were measured, as when each timestep has its own."""
    has_square_root: bool = False
    """`value` is the root of the terms."""
    target_size: float | None = None
    prediction_size: float | None = None
    """Root mean squares, to one digit."""
    is_bounded: bool = False
    """The prediction comes out of a sigmoid or a tanh."""
    is_direct: bool = False
    """No operation that could make a NaN stands between the last layer and the loss."""
    targets_are_ones: bool = False
    """Every target of some term is one positive number, as when a GAN's generator is trained."""
    broadcast: list[list[int]] | None = None
    """The shape of the prediction, and the shape that it was broadcast to."""
    probabilities: list[str] | None = None
    """The activation that made probabilities, and the loss function that should not get them."""
    leak: Literal["tokens", "values", "last"] | None = None
    mixed_by: str | None = None
    """The operation that mixes samples, in words."""
    state_cut_at: str | None = None
    """A linear layer that a loop gives its state to, without a gradient, at every timestep."""


class Names(Struct, omit_defaults=True):
    """The first few of `count` names."""

    first: list[str] = []
    count: int = 0


class Parameters(Struct, omit_defaults=True):
    """The trainable parameters, over all checks so far."""

    count: int = 0
    rate: float | None = None
    """The highest learning rate among them. None if no optimizer was seen to step with them."""
    speed: float | None = None
    """The share of its size by which the median one moved in a step, since the last check."""
    never_updated: Names = field(default_factory=Names)
    """Parameters that get gradients and have never changed. A whole module is one name."""
    never_updated_why: Literal["no step", "left out", "zero rate", "no effect"] | None = None
    no_gradient: Names = field(default_factory=Names)
    """Modules that ran and are optimised, and got none, or only zeros, at the last few checks."""
    only_zeros: bool = False
    idle: Names = field(default_factory=Names)
    """Optimised modules that have never got a gradient, and never ran with gradients on."""
    reached: str | None = None
    """The next module after `no_gradient` or `idle`, in the model's order, that gets one."""
    not_cleared: Names = field(default_factory=Names)
    """Parameters whose `.grad` was not cleared between an optimizer's steps, in most checks."""
    checksums: list[float] | None = None
    """Sums over a sample of the weights, by which ranks are compared. Only with several ranks."""
    has_ddp: bool = False
    optimizer: str | None = None
    """The class of the last optimizer that stepped with them."""
    is_rescaled: bool = False
    """The script changes their gradients in place before a step, as clipping does."""


class LearningCheck(Struct, omit_defaults=True):
    """What one check saw, at the optimizer's step `update`."""

    update: int
    loss: Loss
    parameters: Parameters
