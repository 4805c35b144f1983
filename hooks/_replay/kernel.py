"""The replay for a GPU, in a number of operations that grows only with log(timesteps).

The loop over time is left to torch's own fused kernel. We call it on one layer with an extra input
`z` of zeros, which changes no value. If the weights of `z` are `weight_hh`, the gradient of `z[t]`
is what timestep t sends back to `h[t - 1]` through those weights. The rest of each state's gradient
passes through time element by element, which a parallel scan can follow.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._base.devices import widest_float
from .._base.private import tracked
from .._base.private_kernels import copy_all, flat_copies, untraced_grad
from .arithmetic import linear, linear_recurrence_
from .family import Chunk, Family, GateGrads, Weights
from .layout import Layout, TimeSlice
from .scan import Incoming, LayerGrads, LayerTape, Replay, backward_chunk
from .timestep import GradientHooks, TimestepOps


def replay_of(tape: LayerTape) -> Replay:
    """The quicker replay of a layer on its device. It cannot apply rules."""
    if tape.x.is_cpu or tape.layout.steps == 1:
        return Replay(tape)
    return KernelReplay(tape)


def run_kernel(
    family: Family, layout: Layout, x: Tensor, initial: list[Tensor], directions: Sequence[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Runs one layer on `[rows, features]`. Returns its output, and the weights that it read."""
    weights = [weight for each in directions for weight in each if weight is not None]
    is_bidirectional = len(directions) == 2
    weights = flat_copies(weights, family.mode, 1, is_bidirectional)
    states = [state.contiguous() for state in initial]
    state = states if len(states) > 1 else states[0]
    options = weights, directions[0].bias_ih is not None, 1, 0.0, True, is_bidirectional
    kernel = getattr(torch, family.kernel)
    with tracked():
        if layout.is_ragged:
            return kernel(x, torch.tensor(layout.sizes, device="cpu"), state, *options)[0], weights
        x = x.reshape(layout.steps, layout.batch, -1)
        return kernel(x, state, *options, False)[0].flatten(0, 1), weights


class KernelReplay(Replay):
    """Its one chunk holds every row side by side, as a single timestep of a large batch."""

    def _make_chunks(self) -> list[Chunk]:
        tape, layout, weights = self.tape, self.tape.layout, self.backward_weights
        self._initial = [state.to(self.dtype) for state in tape.initial]
        h, *c = self.states
        # Until `c` is known, only the first timestep has a previous one.
        known = [h, *map(torch.zeros_like, c)]
        previous = [self._previous(*pair) for pair in zip(known, self._initial, strict=True)]
        time = TimeSlice(0, 1, layout.rows, 0, reverse=False)
        ops = TimestepOps(weights.weight_hh, weights.weight_hr, layout.rows, 1)
        states = [time.of(state) for state in self.states]
        chunk = tape.family.chunk(time, self.weights, ops, time.of(self.x), previous, states, None)
        if c:
            self._scan_(c[0], chunk.retention()[0], tape.reverse)
            previous[1] = self._previous(c[0], self._initial[1])
        return [chunk]

    def backward(
        self, incoming: Incoming, hooks: GradientHooks | None = None, keep: bool = True
    ) -> LayerGrads:
        assert not hooks, "rules need the loop over timesteps"
        tape, (chunk,) = self.tape, self.chunks
        dh, *others = self.entering_rows(incoming)
        dh = torch.zeros_like(self.states[0]) if dh is None else dh
        dc = others[0] if others else None
        if dc is not None and incoming.c_is_total:
            dc = dc - chunk.path_through_h(dh[None])[0]
        if dc is None:
            dx, sent = self._through_kernel(dh)
        else:
            dx, sent = self._through_kernel_with_c(dh, dc)
        grads = [dh + self._following(sent)]
        if others:
            through_h = chunk.path_through_h(grads[0][None])[0]
            grads.append(through_h if dc is None else through_h.add_(dc))
        initial = [tape.layout.first(sent, tape.reverse)]
        if tape.family.retains:
            self._scan_(grads[-1], self._next_retention, not tape.reverse)
            retained = tape.layout.first(chunk.retention()[0] * grads[-1], tape.reverse)
            initial = [*initial, retained] if others else [initial[0] + retained]
        gates = [self._one_step_back(grads, c_is_total=True)[0]] if keep else []
        return LayerGrads(self, grads, initial, dx, gates)

    def _through_kernel(self, dh: Tensor) -> tuple[Tensor, Tensor]:
        """The input's gradient, and what each row sends to the `h` before through `weight_hh`."""
        wide_x, output = self._graph
        grad = self._in_run_order(untraced_grad(output, wide_x, self._in_run_order(dh)))
        inputs = self.x.shape[-1]
        sent = self.chunks[0].sent_to_h(grad[None, :, inputs:], self.backward_weights.weight_hh)
        return grad[:, :inputs], sent[0]

    def _through_kernel_with_c(self, dh: Tensor, dc: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel takes no gradient for each `c`, so that is first turned into one for `h`."""
        carried = dc.clone()
        self._scan_(carried, self._next_retention, not self.tape.reverse)
        gates, (from_c, _) = self._one_step_back([None, carried], c_is_total=False)
        dx, sent = self._through_kernel(dh + self._following(from_c))
        weight_ih = self.backward_weights.weight_ih
        return linear(gates.input_side()[0], weight_ih.t(), plus=dx), sent + from_c

    def _one_step_back(
        self, grads: Sequence[Tensor | None], c_is_total: bool
    ) -> tuple[GateGrads, list[Tensor]]:
        """The gradients of each row's gates and previous states, from those of its states."""
        scratch = [state.new_empty(state.shape) for state in self.states]
        previous = [state.new_zeros(state.shape) for state in self.states]
        incoming = Incoming(list(grads), [None] * len(grads), c_is_total)
        return backward_chunk(self.chunks[0], incoming, scratch, previous, {}), previous

    @cached_property
    def _graph(self) -> tuple[Tensor, Tensor]:
        """The input `[x | z]` of our own call of the kernel, and its output."""
        tape = self.tape
        extra = self.chunks[0].extra_weights(self.backward_weights.weight_hh)

        def widened(weights: Weights) -> Weights:
            return weights._replace(weight_ih=torch.cat((weights.weight_ih, extra), 1))

        z = self.x.new_zeros(()).expand(len(self.x), extra.shape[1])
        wide_x = torch.cat((self._in_run_order(self.x), z), 1).requires_grad_()
        initial = [state[None] for state in self._initial]
        with saved_tensors_hooks(Tensor.detach, Tensor.detach):  # in place of the user's own
            output, read = run_kernel(
                tape.family, tape.layout, wide_x, initial, [widened(self.weights)]
            )
        if tape.backward_weights is not None:
            copy_all(read, [each for each in widened(self.backward_weights) if each is not None])
        return wide_x, output

    @cached_property
    def _next_retention(self) -> Tensor:
        return self._following(self.chunks[0].retention()[0])

    def _in_run_order(self, rows: Tensor) -> Tensor:
        """Mirrors the reverse direction in time, which the kernel then runs as a forward one."""
        return self.tape.layout.mirrored(rows) if self.tape.reverse else rows

    def _previous(self, rows: Tensor, initial: Tensor) -> Tensor:
        return self.tape.layout.shifted(rows, initial, self.tape.reverse)

    def _following(self, rows: Tensor) -> Tensor:
        layout = self.tape.layout
        zeros = rows.new_zeros((layout.batch, rows.shape[1]))
        return layout.shifted(rows, zeros, not self.tape.reverse)

    def _scan_(self, rows: Tensor, factors: Tensor, reverse: bool) -> None:
        """Adds to each row its factor times the finished row of the timestep before."""
        layout, wide = self.tape.layout, widest_float(rows.device)
        values, products = (layout.pad(each.to(wide, copy=True)) for each in (rows, factors))
        linear_recurrence_(values, products, reverse)
        rows.copy_(layout.unpad(values))
