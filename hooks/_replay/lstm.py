"""The LSTM family.

With c' the previous cell state, c = f * c' + i * g, and h = o * tanh(c), which `weight_hr` may
then project.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from .._base.devices import as_array
from .arithmetic import linear, tanh
from .family import Chunk, Family, GateGrads, aten
from .timestep import GradientHooks


@dataclass(eq=False, repr=False)  # so that `__post_init__` is called
class LstmChunk(Chunk):
    """The maths of an LSTM. The kernel does not return `c`, so a new chunk recomputes it."""

    def __post_init__(self) -> None:
        if self.kernel_gates is not None:
            self._gates = self.kernel_gates.chunk(4, -1)
            self._fill_c()
            if self._reproduces_h():
                return
        self._gates = self._recompute_gates()
        self._fill_c()

    def _recompute_gates(self) -> tuple[Tensor, ...]:
        """i, f, g and o after their activations, for all timesteps at once."""
        weights = self.weights
        joint = linear(self.x, weights.weight_ih, weights.bias_ih)
        joint = linear(self.previous_h(), weights.weight_hh, weights.bias_hh, plus=joint)
        i, f, g, o = joint.chunk(4, -1)
        tanh_g = tanh(g)
        joint.sigmoid_()  # one pass over all four is quicker than three over slices
        g.copy_(tanh_g)
        return i, f, g, o

    def _fill_c(self) -> None:
        """Runs the recurrence of `c` forwards, into `states[1]`."""
        i, f, g, _ = self._gates
        c, addcmul_ = self.states[1], self.ops.addcmul_
        torch.mul(i, g, out=c)
        previous_c = self.ops.view(self.initial[1])
        for c_t, f_t in zip(self.in_forward_order(c), self.in_forward_order(f), strict=True):
            addcmul_(c_t, f_t, previous_c)
            previous_c = c_t

    def _reproduces_h(self) -> bool:
        """True if the gates and `c` lead to the last `h` that the kernel returned. CPU only."""
        o = self.time.last(self._gates[3]).numpy()
        h = as_array(self.time.last(self.states[0]))
        c = self.time.last(self.states[1]).numpy()
        error = abs(o * np.tanh(c) - h).max()
        return bool(o.min() > 0 and error <= 1e-4 * abs(h).max())

    def _slopes(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the slopes, dh/dc, and `h` before its projection if there is one.

        The slopes are `[steps, samples, 5, size]`: those of c by c', i, f and g, which one
        operation can then multiply by the gradient of c, and that of h by o.
        """
        i, f, g, o = self._gates
        c = self.states[1]
        slopes = c.new_empty((self.time.steps, self.time.samples, 5, c.shape[-1]))
        to_previous_c, to_i, to_f, to_g, to_o = slopes.unbind(2)
        tanh_c = tanh(c)
        to_previous_c.copy_(f)
        aten.sigmoid_backward.grad_input(g, i, grad_input=to_i)
        aten.sigmoid_backward.grad_input(self.time.previous(self.initial[1], c), f, grad_input=to_f)
        aten.tanh_backward.grad_input(i, g, grad_input=to_g)
        aten.sigmoid_backward.grad_input(tanh_c, o, grad_input=to_o)
        unprojected = None
        if self.weights.weight_hr is not None:
            unprojected = o * tanh_c
        h_to_c = aten.tanh_backward.grad_input(o, tanh_c, grad_input=tanh_c)
        return slopes, h_to_c, unprojected

    def path_through_h(self, dh: Tensor) -> Tensor:
        if self.weights.weight_hr is not None:
            dh = self.ops.unproject(dh)
        return aten.tanh_backward(dh * self._gates[3], tanh(self.states[1]))  # type: ignore[no-any-return]

    def gate_values(self) -> tuple[Tensor, ...]:
        return self._gates

    def retention(self) -> Tensor:
        return self._gates[1]

    def backward(
        self, grads: list[Tensor], carry: list[Tensor], hooks: GradientHooks, c_enters: bool
    ) -> tuple[GateGrads, list[Tensor]]:
        slopes, h_to_c, unprojected = self._slopes()  # the scan turns them into gradients, in place
        self.time.last(grads[0]).add_(carry[0])
        self._scan(slopes, h_to_c, grads, carry[1], c_enters, hooks)
        gate_grads = slopes[:, :, 1:].flatten(2)
        initial_dh = torch.zeros_like(carry[0])
        ops = self.ops
        ops.add_recurrent(ops.view(initial_dh), ops.view(self.time.earliest(gate_grads)))
        initial_dc = self.time.earliest(slopes)[:, 0]
        return GateGrads(gate_grads, unprojected), [initial_dh, initial_dc]

    def _scan(
        self,
        slopes: Tensor,
        h_to_c: Tensor,
        grads: list[Tensor],
        last_dc: Tensor,
        c_enters: bool,
        hooks: GradientHooks,
    ) -> None:
        """Goes back through the timesteps, completing `grads` and multiplying `slopes` by them."""
        ops, timesteps = self.ops, self.in_backward_order
        add_recurrent, addcmul = ops.add_recurrent, ops.addcmul
        on_h, on_c, on_i, on_f, on_g, on_o = (
            ops.adapt(hooks.get(name)) for name in (*LSTM.states, *LSTM.gates)
        )
        projects = self.weights.weight_hr is not None
        by_gate = slopes.transpose(1, 2)
        carried_dc, later_gates = ops.view(last_dc), None
        for t, dh, dc, h_to_c_t, through_c, previous_dc, do, gates in zip(
            self.time.backward_order(),
            timesteps(grads[0]),
            timesteps(grads[1]),
            timesteps(h_to_c),
            timesteps(by_gate[:, :4]),
            timesteps(by_gate[:, 0]),
            timesteps(by_gate[:, 4]),
            timesteps(slopes[:, :, 1:].flatten(2)),
            strict=True,
        ):
            if later_gates is not None:
                add_recurrent(dh, later_gates)
            if on_h:
                on_h(t, dh)
            if projects:
                dh = ops.unproject(dh)
            if c_enters:
                carried_dc = dc + carried_dc
            addcmul(carried_dc, dh, h_to_c_t, dc)
            if on_c:
                on_c(t, dc)
            through_c *= dc
            do *= dh
            if on_i:
                on_i(t, through_c[1])
            if on_f:
                on_f(t, through_c[2])
            if on_g:
                on_g(t, through_c[3])
            if on_o:
                on_o(t, do)
            carried_dc, later_gates = previous_dc, gates


LSTM = Family(
    kernel="lstm",
    states=("h", "c"),
    gates=("gate.i", "gate.f", "gate.g", "gate.o"),
    chunk=LstmChunk,
    modules=(nn.LSTM, nn.LSTMCell),
    nonfinite_persists=True,
    retains=True,
)
