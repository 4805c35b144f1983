"""The GRU family.

With h' the previous state, n = tanh(W_in x + b_in + r * (W_hn h' + b_hn)), and
h = (1 - z) * n + z * h'.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from .arithmetic import linear, matmul, tanh
from .family import Chunk, Family, GateGrads, aten
from .timestep import GradientHooks


class GruGateGrads(GateGrads):
    """`r` scales the hidden side of `n`, so the two sides of that gate have different gradients.

    `values` is `[steps, samples, 4, size]`: r, z, the hidden side of n, and n.
    """

    sides_alike = False

    def input_side(self) -> Tensor:
        return torch.cat((self.values[:, :, :2], self.values[:, :, 3:]), 2).flatten(2)

    def hidden_side(self) -> Tensor:
        return self.values[:, :, :3].flatten(2)


class GruChunk(Chunk):
    """The maths of a GRU."""

    def _recompute_gates(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """r, z and n after their activations, and the hidden side of n."""
        weights, size = self.weights, self.states[0].shape[-1]
        from_x = linear(self.x, weights.weight_ih, weights.bias_ih)
        from_h = linear(self.previous_h(), weights.weight_hh, weights.bias_hh)
        r, z = (from_x[..., : 2 * size] + from_h[..., : 2 * size]).sigmoid_().chunk(2, -1)
        hidden_n = from_h[..., 2 * size :]
        return r, z, tanh(torch.addcmul(from_x[..., 2 * size :], r, hidden_n)), hidden_n

    @cached_property
    def _reset_and_update(self) -> tuple[Tensor, Tensor]:
        return self._recompute_gates()[:2]

    def gate_values(self) -> tuple[Tensor, ...]:
        return self._recompute_gates()[:3]

    def retention(self) -> Tensor:
        return self._reset_and_update[1]

    def extra_weights(self, weight_hh: Tensor) -> Tensor:
        # The kernel applies `r` to no input, so we take the gates' own gradients from it.
        return torch.eye(len(weight_hh), dtype=weight_hh.dtype, device=weight_hh.device)

    def sent_to_h(self, extra_grad: Tensor, weight_hh: Tensor) -> Tensor:
        r = self._reset_and_update[0]
        extra_grad[..., -r.shape[-1] :].mul_(r)
        return matmul(extra_grad, weight_hh)

    def _slopes(self) -> tuple[Tensor, Tensor]:
        """The slopes of the gates, laid out as in `GruGateGrads`, and `z`.

        Those of z and n are slopes of h. Those of r and of n's hidden side are slopes of n, taken
        before its tanh.
        """
        r, z, n, hidden_n = self._recompute_gates()
        previous_h, size = self.previous_h(), n.shape[-1]
        slopes = n.new_empty((self.time.steps, self.time.samples, 4, size))
        to_r, to_z, to_hidden_n, to_n = slopes.unbind(2)
        aten.sigmoid_backward.grad_input(hidden_n, r, grad_input=to_r)
        aten.sigmoid_backward.grad_input(previous_h - n, z, grad_input=to_z)
        to_hidden_n.copy_(r)
        aten.tanh_backward.grad_input(1 - z, n, grad_input=to_n)
        return slopes, z.contiguous()

    def backward(
        self, grads: list[Tensor], carry: list[Tensor], hooks: GradientHooks, c_enters: bool
    ) -> tuple[GateGrads, list[Tensor]]:
        ops, timesteps = self.ops, self.in_backward_order
        on_h, on_r, on_z, on_n = (ops.adapt(hooks.get(name)) for name in ("h", *GRU.gates))
        slopes, z = self._slopes()
        gate_grads = GruGateGrads(slopes)  # the loop turns the slopes into gradients, in place
        by_gate = slopes.transpose(1, 2)
        if not on_n:  # then all four can be slopes of h, which saves an operation a timestep
            by_gate[:, ::2].mul_(by_gate[:, 3:])
        self.time.last(grads[0]).add_(carry[0])
        h_grads = list(timesteps(grads[0]))
        initial_grad = torch.zeros_like(carry[0])
        for t, dh, previous_dh, z_t, gates, hidden_side in zip(
            self.time.backward_order(),
            h_grads,
            [*h_grads[1:], ops.view(initial_grad)],
            timesteps(z),
            timesteps(by_gate),
            timesteps(gate_grads.hidden_side()),
            strict=True,
        ):
            if on_h:
                on_h(t, dh)
            if on_n:
                dz_and_dn, dr_and_hidden_dn = gates[1::2], gates[::2]
                dz_and_dn *= dh
                on_n(t, gates[3])
                dr_and_hidden_dn *= gates[3]
            else:
                gates *= dh
            if on_z:
                on_z(t, gates[1])
            if on_r:
                on_r(t, gates[0])
            ops.addcmul_(previous_dh, dh, z_t)
            ops.add_recurrent(previous_dh, hidden_side)
        return gate_grads, [initial_grad]


GRU = Family(
    kernel="gru",
    states=("h",),
    gates=("gate.r", "gate.z", "gate.n"),
    chunk=GruChunk,
    modules=(nn.GRU, nn.GRUCell),
    nonfinite_persists=True,
    retains=True,
)
