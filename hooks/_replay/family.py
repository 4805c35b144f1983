"""What each cell family defines: a `Chunk` subclass for its maths, and a `Family`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from sidecar.terms.signals import VALUE

from .layout import TimeSlice
from .timestep import Array, GradientHooks, TimestepOps

aten: Any = torch.ops.aten


class Weights(NamedTuple):
    """The parameters of one direction of one layer."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None

    @classmethod
    def of(cls, flat: list[Any], has_bias: bool) -> "Weights":
        """Names one direction's weights, given in the order that a fused kernel takes them."""
        if has_bias:
            return cls(*flat)
        return cls(flat[0], flat[1], None, None, *flat[2:])

    def cast(self, dtype: torch.dtype) -> "Weights":
        """The same weights, detached and in `dtype`."""
        return Weights._make(
            None if weight is None else weight.detach().to(dtype) for weight in self
        )


@dataclass(slots=True)
class GateGrads:
    """The gradients of a chunk's gates before their activation, `[steps, samples, gates * size]`.

    A gate usually sums an input side and a hidden side, so the two have the same gradient.
    """

    values: Tensor
    unprojected: Tensor | None = None
    """`h` before `weight_hr` projects it, if the layer has that weight."""
    sides_alike: ClassVar[bool] = True

    def input_side(self) -> Tensor:
        """The gradient of `weight_ih @ x + bias_ih`: that of all the gates, side by side."""
        return self.values

    def hidden_side(self) -> Tensor:
        """The gradient of `weight_hh @ h + bias_hh`."""
        return self.values


@dataclass(eq=False, repr=False)
class Chunk(ABC):
    """Some consecutive timesteps of one layer. Each cell family has a subclass with its maths.

    `x` and `states` are `[steps, samples, features]`, and `initial` has the states before the
    first of these timesteps. `states[0]` is `h`, which the kernel returned. A family with more
    states fills them in when it is made, for which it may use `kernel_gates` after checking them.
    """

    time: TimeSlice
    weights: Weights
    ops: TimestepOps
    x: Tensor
    initial: list[Tensor]
    states: list[Tensor]
    kernel_gates: Tensor | None

    @abstractmethod
    def backward(
        self, grads: list[Tensor], carry: list[Tensor], hooks: GradientHooks, c_enters: bool
    ) -> tuple[GateGrads, list[Tensor]]:
        """Backpropagates through the chunk. Returns the gradients of its gates and of `initial`.

        `grads` holds what enters each state from outside the layer, and is overwritten with the
        state's total gradient. Unless `c_enters`, `grads[1]` starts undefined. `carry` has the
        gradients of the last states, from the timesteps that follow. Each of `hooks` is called once
        a timestep, when its signal's gradient is complete and before that is used.
        """

    @abstractmethod
    def gate_values(self) -> tuple[Tensor, ...]:
        """Each gate after its activation, `[steps, samples, size]`."""

    def path_through_h(self, dh: Tensor) -> Tensor:
        """What the gradient of `h` adds to that of the same timestep's `c`, if there is one."""
        raise NotImplementedError

    def retention(self) -> Tensor:
        """The gate that multiplies the previous value of the last state, if the family has one."""
        raise NotImplementedError

    def extra_weights(self, weight_hh: Tensor) -> Tensor:
        """The weights of the input of zeros that `kernel.py` adds."""
        return weight_hh

    def sent_to_h(self, extra_grad: Tensor, weight_hh: Tensor) -> Tensor:
        """From the gradient of that input, what the previous `h` gets through `weight_hh`."""
        return extra_grad

    def previous_h(self) -> Tensor:
        """The `h` that each timestep started from."""
        return self.time.previous(self.initial[0], self.states[0])

    def in_forward_order(self, tensor: Tensor) -> Array:
        """The timesteps of `[steps, ...]`, in the order of the forward pass."""
        timesteps = self.ops.unbind(tensor)
        if self.time.reverse:
            return timesteps[::-1]
        return timesteps

    def in_backward_order(self, tensor: Tensor) -> Array:
        """The timesteps of `[steps, ...]`, in the order of the backward pass."""
        timesteps = self.ops.unbind(tensor)
        if self.time.reverse:
            return timesteps
        return timesteps[::-1]


@dataclass(frozen=True, slots=True)
class Family:
    """One of torch's built-in recurrences: its names, its modules and its maths."""

    kernel: str
    """The name of its fused kernel in torch. The kernel of its cell adds `_cell`."""
    states: tuple[str, ...]
    """The signals of its states, `h` first."""
    gates: tuple[str, ...]
    """The signals of its gates, in the order of the weights' rows."""
    chunk: type[Chunk]
    """Its maths."""
    modules: tuple[type[nn.Module], type[nn.Module]]
    """The torch classes that it covers: the fused module, then the cell."""
    nonfinite_persists: bool
    """True if a non-finite state never recovers, so that the last state tells of all before it."""
    retains: bool = False
    """True if a gate passes part of its last state on unchanged: see `Chunk.retention`."""
    accepts: Callable[[Any], bool] = lambda module: True
    """Picks out its own instances of `modules`, if another family has the same classes."""

    @property
    def mode(self) -> str:
        """Its name in `nn.RNNBase.mode`."""
        return self.kernel.upper()

    def covers(self, module: nn.Module) -> bool:
        """True if the module is of this family."""
        return isinstance(module, self.modules) and self.accepts(module)

    def signals(self, module: nn.Module) -> list[str]:
        """Every signal that a site of this module has."""
        weights = ["weight_ih", "weight_hh"]
        if module.bias:
            weights += ["bias_ih", "bias_hh"]
        if getattr(module, "proj_size", 0):
            weights.append("weight_hr")
        parameters = [f"param.{name}" for name in weights]
        reach = [f"reach.{state}" for state in self.states]
        values = [VALUE + name for name in (*self.states, *self.gates)]
        return [*self.states, "input", *self.gates, *parameters, *reach, *values]
