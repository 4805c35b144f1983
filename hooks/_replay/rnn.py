"""The two plain RNN families: h = tanh(gate), and h = relu(gate). `h` alone gives the slope."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from .family import Chunk, Family, GateGrads
from .timestep import Array, GradientHooks


class RnnChunk(Chunk):
    """The maths of a plain RNN, apart from its activation."""

    @abstractmethod
    def _slopes(self) -> Tensor:
        """A new contiguous tensor with what `_through_activation` needs of each timestep."""

    @abstractmethod
    def _through_activation(self, dh: Array, slope: Array) -> None:
        """Overwrites one timestep of `_slopes` with the gradient of the gate."""

    def gate_values(self) -> tuple[Tensor, ...]:
        return (self.states[0].clone(),)

    def backward(
        self, grads: list[Tensor], carry: list[Tensor], hooks: GradientHooks, c_enters: bool
    ) -> tuple[GateGrads, list[Tensor]]:
        ops = self.ops
        on_h, on_gate = ops.adapt(hooks.get("h")), ops.adapt(hooks.get("gate.h"))
        gate_grads = self._slopes()  # the loop turns the slopes into gradients, in place
        self.time.last(grads[0]).add_(carry[0])
        h_grads = list(self.in_backward_order(grads[0]))
        initial_grad = torch.zeros_like(carry[0])
        for t, dh, previous_dh, gate in zip(
            self.time.backward_order(),
            h_grads,
            [*h_grads[1:], ops.view(initial_grad)],
            self.in_backward_order(gate_grads),
            strict=True,
        ):
            if on_h:
                on_h(t, dh)
            self._through_activation(dh, gate)
            if on_gate:
                on_gate(t, gate)
            ops.add_recurrent(previous_dh, gate)
        return GateGrads(gate_grads), [initial_grad]


class TanhChunk(RnnChunk):
    """The slope of tanh is 1 - h²."""

    def _slopes(self) -> Tensor:
        h = self.states[0]
        return (1 - h * h).contiguous()

    def _through_activation(self, dh: Array, slope: Array) -> None:
        slope *= dh


class ReluChunk(RnnChunk):
    """The gradient passes where `h` is positive, so a copy of `h` stands for the slope."""

    def _slopes(self) -> Tensor:
        return self.states[0].clone(memory_format=torch.contiguous_format)

    def _through_activation(self, dh: Array, slope: Array) -> None:
        # Not a product with 0 or 1: a closed unit must stop an infinite gradient too.
        if isinstance(slope, Tensor):
            slope[...] = torch.where(slope <= 0, 0, dh)
        else:
            slope[...] = np.where(slope <= 0, 0, dh)


TANH = Family(
    kernel="rnn_tanh",
    states=("h",),
    gates=("gate.h",),
    chunk=TanhChunk,
    modules=(nn.RNN, nn.RNNCell),
    nonfinite_persists=False,  # tanh(inf) is 1
    accepts=lambda module: module.nonlinearity != "relu",
)
RELU = Family(
    kernel="rnn_relu",
    states=("h",),
    gates=("gate.h",),
    chunk=ReluChunk,
    modules=(nn.RNN, nn.RNNCell),
    nonfinite_persists=False,  # relu(-inf) is 0
    accepts=lambda module: module.nonlinearity == "relu",
)
