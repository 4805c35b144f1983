"""A call of nn.LSTM, nn.GRU or nn.RNN whose layers all ran in one kernel call.

They run this way on a GPU, and on any device in steps that are not being recorded. Only the input,
the output and their gradients are visible. If the step is needed, `unstack` recomputes the values
and gradients between the layers. Here `site` is the index of one layer and direction.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from .._replay.backends.interface import StateGradients
from .._replay.dropout import Dropout
from .._replay.kernel import KernelReplay, run_kernel
from .._replay.layout import Layout
from .._replay.scan import Replay, joined_or_zeros, plain_maths, precise, summed
from .._replay.weights import input_gradient
from .builtin_call import OUTPUT, FusedCall, LayerKeys, SavedLayer
from .calls import Call, CallGradients
from .weights import SavedWeights

# A replay takes about 20 times the memory of its layer's output. Up to this size it is kept, as
# building it again would cost more in kernel launches.
_MOST_ELEMENTS_KEPT = 1 << 22
# Relative to the output's largest value. It allows for TF32, which cuDNN uses by default.
_LEAST_TOLERANCE = 2e-3
_NOTHING = torch.empty(0, device="cpu")


class StackCall(FusedCall):
    """A `FusedCall` whose inner layers' outputs and gradients are unknown until `unstack` runs."""

    __slots__ = ("_dropout", "_initial", "_output", "batch_first", "lowest")
    batch_first: bool
    lowest: int
    """The first layer that needs a gradient."""

    def keep_whole(
        self,
        given: tuple[Tensor, list[Tensor], SavedWeights],
        output: Tensor,
        dropout: Dropout | None,
        keys: LayerKeys | None,
    ) -> None:
        """Saves the call's output, and `given`: its input, initial states and weights."""
        (x, self._initial, weights), self._output, self._dropout = given, output, dropout
        by_layer = zip(*(state.split(self.directions) for state in self._initial), strict=True)
        unknown = output[:0]
        layers = [SavedLayer(unknown, list(initial), unknown, keys) for initial in by_layer]
        layers[0] = layers[0]._replace(x=x)
        layers[-1] = layers[-1]._replace(output=output)
        self.keep(layers, weights)

    def by_layer(self, slot: tuple[int, int], grad: Tensor) -> dict[tuple[int, int], Tensor]:
        if slot[1] == OUTPUT:
            is_top = slot[0] == len(self.layers) - 1
            return {slot: grad.transpose(0, 1) if self.batch_first else grad} if is_top else {}
        layers = list(enumerate(grad.split(self.directions)))[self.lowest :]
        return {(layer, slot[1]): part for layer, part in layers}

    def as_initial(self, site: int, grad: Tensor) -> Tensor:
        whole = grad.new_zeros((len(self._initial[0]), *grad.shape))
        whole[site] = grad
        return whole

    def replay(self, site: int, gradients: CallGradients) -> Replay:
        kept = gradients.replays = gradients.replays or {}
        replay = kept.get(site) or super().replay(site, gradients)
        if self._output.numel() <= _MOST_ELEMENTS_KEPT:
            kept[site] = replay
        return replay

    def release(self) -> None:
        super().release()
        self._dropout, self._initial, self._output = None, [], _NOTHING

    def _unstack(self, gradients: CallGradients) -> None:
        """Recomputes the layers bottom up, and then backpropagates from the top layer down."""
        masks = self.rebuild_layers(gradients)
        gradients.unstacked = {}
        for layer in range(len(self.layers) - 1, self.lowest, -1):
            to_input = None
            for site in self._sites(layer):
                if (incoming := self.incoming(site, gradients.grads)) is not None:
                    replay = self.replay(site, gradients)
                    found = replay.backward(incoming, keep=not isinstance(replay, KernelReplay))
                    gradients.unstacked[site] = StateGradients(found.states, replay.states)
                    to_input = summed(to_input, input_gradient(found))
            if to_input is not None:
                if self._dropout is not None:
                    to_input = self._dropout.apply(to_input, masks[layer - 1])
                gradients.grads[layer - 1, OUTPUT] = self._like_output(to_input)

    def rebuild_layers(self, gradients: CallGradients) -> list[Tensor]:
        """Fills in each layer's input and output. Returns the masks between the layers."""
        assert self.weights is not None
        family, dropout, layers = self.target.family, self._dropout, list(self.layers)
        flat, dtype, masks = self.weights.flat, precise(self._output.dtype), []
        if dropout is not None:
            seed, rows = self.position.sequence.serial, self._output.flatten(0, -2)
            try:
                masks = dropout.masks(family, self.layout, self._initial, rows, seed)
            except own_errors(RuntimeError):  # cuDNN refused our call
                dropout = replace(dropout, state=None)
                masks = dropout.masks(family, self.layout, self._initial, rows, seed)
        # The top layer's output is known. It is recomputed only to check the dropout masks.
        for k in range(len(layers) - (dropout is None)):
            x, *initial = (each.to(dtype) for each in (layers[k].x, *layers[k].initial))
            weights = [self._named(flat, site).cast(dtype) for site in self._sites(k)]
            rows, _ = run_kernel(family, self.layout, x.flatten(0, -2), initial, weights)
            layers[k] = layers[k]._replace(output=self._like_output(rows))
            if k + 1 < len(layers):
                x = layers[k].output
                if dropout is not None:
                    x = self._like_output(dropout.apply(rows, masks[k]))
                layers[k + 1] = layers[k + 1]._replace(x=x)
        if dropout is not None:
            is_guessed = dropout.state is None
            gradients.approximate = is_guessed or _differ(layers[-1].output, self._output)
        self.layers = layers
        return masks

    def _sites(self, layer: int) -> range:
        return range(layer * self.directions, (layer + 1) * self.directions)

    def _like_output(self, rows: Tensor) -> Tensor:
        """Gives rows the output's shape and dtype, so that they round as the real ones did."""
        return rows.to(self._output.dtype).reshape(self._output.shape)


def unstack(reached: Iterable[tuple[Call, CallGradients]]) -> None:
    """Rebuilds the inner layers of each `StackCall` among these, and the gradients between them."""
    groups: dict[Hashable, list[tuple[StackCall, CallGradients]]] = {}
    for call, gradients in reached:
        if isinstance(call, StackCall) and call.layers and gradients.unstacked is None:
            groups.setdefault(_batch_key(call), []).append((call, gradients))
    for alike in groups.values():
        if len(alike) == 1:
            plain_maths(alike[0][0]._unstack, alike[0][1])
        else:
            plain_maths(_unstack_side_by_side, alike)


def _batch_key(call: StackCall) -> Hashable:
    """A key that is equal for one-timestep calls of a module that can be unstacked as one batch."""
    if call.layout.steps > 1 or call.layout.is_packed or len(call.layers) == 1:
        return call
    return call.weights, call.layers[0].x.shape, call._output.dtype, call._dropout, call.lowest


def _unstack_side_by_side(calls: list[tuple[StackCall, CallGradients]]) -> None:
    """Unstacks many one-timestep calls as one large batch, to save kernel launches."""
    one, of_one = calls[0]
    assert one.weights is not None
    batch = one.layout.batch
    layout = Layout([batch * len(calls)], None, one.layout.device)
    about: Any = one.target, one.position, one.spec, (), None
    joint = StackCall(*about, layout=layout, directions=one.directions, has_bias=one.has_bias)
    joint.lowest = one.lowest
    tensors = ((call.layers[0].x, call._output, *call._initial) for call, _ in calls)
    x, output, *initial = (torch.cat(parts, 1) for parts in zip(*tensors, strict=True))
    joint.keep_whole((x, initial, one.weights), output, one._dropout, None)
    found = CallGradients(is_recorded=True, weights=of_one.weights)
    for slot in {slot for _, gradients in calls for slot in gradients.grads}:
        found.grads[slot] = joined_or_zeros([each.grads.get(slot) for _, each in calls], 1)
    joint._unstack(found)
    for k, (call, gradients) in enumerate(calls):
        own = slice(k * batch, (k + 1) * batch)
        call.layers = [
            layer._replace(x=rebuilt.x[:, own], output=rebuilt.output[:, own])
            for layer, rebuilt in zip(call.layers, joint.layers, strict=True)
        ]
        for layer in range(len(joint.layers) - 1):
            if (layer, OUTPUT) in found.grads:
                gradients.grads[layer, OUTPUT] = found.grads[layer, OUTPUT][:, own]
        gradients.unstacked, gradients.approximate = {}, found.approximate


def _differ(rebuilt: Tensor, real: Tensor) -> Tensor:
    """Whether two outputs differ by more than rounding, as one boolean on their device."""
    rebuilt, real = (each.nan_to_num(0, 0, 0) for each in (rebuilt, real))
    tolerance = max(_LEAST_TOLERANCE, 4 * torch.finfo(real.dtype).eps)
    error, peak = (torch.linalg.vector_norm(each, torch.inf) for each in (rebuilt - real, real))
    return error > tolerance * peak  # type: ignore[no-any-return]
