"""Runs and traces one call of the kernel of nn.LSTM, nn.GRU or nn.RNN.

On the CPU we call the kernel once per layer, and draw the dropout between the layers as it would
have. That shows each layer's input and output, and changes no bit. On other devices it would change
the dropout masks, so the user's call is made as it is, unless a rule acts on it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.private import next_node_id, onednn_gates
from .._base.private_kernels import (
    DropoutStateCopier,
    direction_nodes,
    suits_onednn,
    wants_flat_weights,
)
from .._graph.builtin_call import OUTPUT, FusedCall, LayerKeys, SavedLayer
from .._graph.events import CallHidden, Obstacle
from .._graph.node_hooks import hook_tensor
from .._graph.nodes import key_of, next_edges
from .._graph.protocols import CallRewrite, LayerSpec
from .._graph.stack_call import StackCall
from .._graph.targets import Fused, Target
from .._graph.weights import SavedWeights
from .._replay.backends.interface import LayerRun
from .._replay.backends.registry import reader_for
from .._replay.dropout import Dropout
from .._replay.layout import Layout
from . import cudnn
from .cells import as_state, states_of
from .linking import link_builtin
from .patches import Function
from .running import CallContext
from .tracer import TRACER

_Call = TypeVar("_Call", bound=FusedCall)
_MOST_DROPOUT_STATES = 32  # for one module in one step. Each takes about 2 MB
_dropout_states: WeakKeyDictionary[Target, tuple[int, int]] = WeakKeyDictionary()
"""For each module: the number of the backward pass to come, and the copies made for it so far."""


def is_packed(args: Any) -> bool:
    """Whether a kernel's second argument is the `batch_sizes` of a PackedSequence."""
    return isinstance(args[3], list | tuple)


@dataclass(frozen=True, slots=True)
class KernelArguments:
    """The positional arguments of a fused kernel, packed or not, by name."""

    x: Tensor
    batch_sizes: Tensor | None
    initial: list[Tensor]
    weights: list[Tensor]
    has_bias: bool
    depth: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False

    @classmethod
    def of(cls, args: Any) -> "KernelArguments":
        if is_packed(args):
            x, batch_sizes, state, *rest = args
        else:
            batch_sizes = None
            x, state, *rest = args
        return cls(x, batch_sizes, states_of(state), *rest)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def draws_dropout(self) -> bool:
        return self.training and self.dropout > 0 and self.depth > 1

    @property
    def torch_draws_dropout(self) -> bool:
        """Whether a GPU's kernel is ordinary operations, whose masks we can draw in its place."""
        return self.x.is_cuda and not torch.backends.cudnn.enabled

    def weights_of(self, layer: int) -> list[Tensor]:
        each = len(self.weights) // self.depth
        return self.weights[layer * each : (layer + 1) * each]

    def initial_of(self, layer: int) -> list[Tensor]:
        if self.depth == 1:
            return self.initial
        return [state.narrow(0, layer * self.directions, self.directions) for state in self.initial]

    def time_first(self, sequence: Tensor) -> Tensor:
        return sequence.transpose(0, 1) if self.batch_first else sequence

    def lowest_trained_layer(self) -> int:
        if any(each.requires_grad for each in (self.x, *self.initial)):
            return 0
        first = next((k for k, each in enumerate(self.weights) if each.requires_grad), 0)
        return first * self.depth // len(self.weights)

    def layout(self, order: Tensor | None) -> Layout:
        if self.batch_sizes is not None:
            return Layout(self.batch_sizes.tolist(), order, self.x.device, is_packed=True)
        if self.batch_first:
            batch, steps = self.x.shape[:2]
        else:
            steps, batch = self.x.shape[:2]
        return Layout([batch] * steps, None, self.x.device)


class _Layer(NamedTuple):
    first_node: int
    run: LayerRun


def run(
    context: CallContext,
    rewrite: CallRewrite | None,
    kernel: Function,
    args: Any,
    order: Tensor | None,
) -> Any:
    """Runs and traces the kernel. `order` is the `sorted_indices` of a packed batch."""
    given = KernelArguments.of(args)
    if not given.x.numel():
        return kernel(*args)
    call = _KernelCall(context, rewrite, kernel, given, given.layout(order), next_node_id())
    if not given.x.is_cpu:
        if rewrite is None:
            return call.run_whole(args)
        if given.draws_dropout and context.is_checkpointed and not given.torch_draws_dropout:
            listeners = [*context.plan.recorders, *context.plan.steerers]
            TRACER.send_event(listeners, CallHidden(context.target, Obstacle.CUDNN_DROPOUT))
            return kernel(*args)
    return call.run_by_layer(args)


@dataclass(slots=True, eq=False, repr=False)
class _KernelCall:
    """One call of the kernel, while it runs."""

    context: CallContext
    rewrite: CallRewrite | None
    kernel: Function
    given: KernelArguments
    layout: Layout
    first_node: int

    def run_whole(self, args: Any) -> Any:
        """Calls the kernel unchanged, and keeps references to its arguments and results."""
        given, dropout, passes = self.given, None, TRACER.passes
        if given.draws_dropout and self._copies_dropout_state():
            with DropoutStateCopier() as copier:  # type: ignore[no-untyped-call]
                result = self.kernel(*args)
            dropout = Dropout(given.dropout, copier.state, given.batch_first)
        else:
            result = self.kernel(*args)
            if given.draws_dropout:
                dropout = Dropout(given.dropout, None, given.batch_first)
        try:
            if (call := self._link(StackCall, result)) is None:
                return result
            call.batch_first, call.lowest = given.batch_first, given.lowest_trained_layer()
            for slot, tensor in enumerate(result):
                hook_tensor(passes, call, (given.depth - 1, slot), tensor)
            slots = {key_of(tensor): slot for slot, tensor in enumerate(result)}
            keys = LayerKeys(self.first_node, [*map(key_of, given.initial)], slots)
            x, output, *initial = call.saved.keep_all((given.x, result[0], *given.initial))
            weights = SavedWeights.shared(call.target, given.weights, passes.begun, is_needed=True)
            kept = given.time_first(x), initial, weights
            call.keep_whole(kept, given.time_first(output), dropout, keys)
        except own_errors() as error:
            self.context.plan.fail_recording(error)
        return result

    def _copies_dropout_state(self) -> bool:
        """Whether to copy cuDNN's dropout state, so that this call's masks can be drawn again."""
        context, now = self.context, TRACER.passes.begun
        if not (self.layout.steps > 1 and wants_flat_weights(self.given.x)):
            return False
        if context.first_pass is not None or context.is_repeat:
            return False  # no gradient will reach it
        then, count = _dropout_states.get(context.target, (-1, 0))
        count = count + 1 if then == now else 1
        _dropout_states[context.target] = now, count
        return count <= _MOST_DROPOUT_STATES

    def run_by_layer(self, args: Any) -> Any:
        """Runs the layers one at a time, and hooks the outputs of each."""
        context = self.context
        layers: list[_Layer] = []
        if context.first_pass is not None:
            result = self.kernel(*args)
        else:
            try:
                layers = self._run_layers()
            except own_errors(RuntimeError) as error:
                if self.rewrite is not None or context.in_frame:
                    raise  # the rules, or the checkpoint's other pass, need this very graph
                result = self.kernel(*args)  # if the fault is not ours, this raises it again
                context.plan.fail_recording(error)
                return result
            result = _joined(self.given, layers)
        try:
            if (call := self._link(FusedCall, result)) is None:
                return result
            for k, layer in enumerate(layers):
                for slot, tensor in enumerate(layer.run.outputs):
                    hook_tensor(TRACER.passes, call, (k, slot), tensor)
        except own_errors() as error:
            context.plan.fail(error)
            return result
        try:
            if context.plan.recorders:
                _keep(call, self.given, layers)
        except own_errors() as error:
            context.plan.fail_recording(error)
        return result

    def _run_layers(self) -> list[_Layer]:
        """Calls the kernel once for each layer."""
        context, rewrite, kernel, given = self.context, self.rewrite, self.kernel, self.given
        target, layout, directions = context.target, self.layout, given.directions
        assert isinstance(target, Fused)
        options = (given.has_bias, 1, 0.0, given.training, given.bidirectional)

        def run_layer(k: int, x: Tensor, initial: list[Tensor], weights: list[Any]) -> Any:
            if given.depth > 1:
                try:
                    weights = cudnn.flattened(target, k, given.weights_of(k), weights)
                except own_errors(RuntimeError) as error:  # out of memory: cuDNN flattens them
                    context.plan.fail_recording(error)
            if given.batch_sizes is None:
                return tuple(kernel(x, as_state(initial), weights, *options, False))
            return tuple(kernel(x, given.batch_sizes, as_state(initial), weights, *options))

        x = given.time_first(given.x)
        if rewrite is not None:
            x = rewrite.rewrite_input(x)
        layers = []
        for k in range(given.depth):
            if k and given.draws_dropout:
                x = torch.nn.functional.dropout(x, given.dropout)
            initial, weights, first_node = given.initial_of(k), given.weights_of(k), next_node_id()
            spec = LayerSpec(target, partial(run_layer, k), k, layout, directions, given.has_bias)
            if rewrite is not None and rewrite.steers(spec):
                outputs = rewrite.run_layer(spec, x, initial, weights)
            else:
                outputs = run_layer(k, x, initial, weights)
            ran = LayerRun(target.family, layout, directions, x, initial, outputs)
            layers.append(_Layer(first_node, ran))
            x = outputs[0]
        return layers

    def _link(self, kind: type[_Call], result: tuple[Tensor, ...]) -> _Call | None:
        """Makes the `Call`, and links it into its sequence. None if it has no graph."""
        context, given, layout = self.context, self.given, self.layout
        steps = 0 if context.edge(result[0]) is None else layout.steps
        tensors = given.x, given.initial, given.weights
        position = link_builtin(context, self.first_node, steps, tensors, result[1:])
        if position is None:
            return None
        position.outputs = [((OUTPUT,), key_of(result[0]))]
        rules = self.rewrite.rules if self.rewrite else None
        common = context.target, position, context.plan.spec, context.plan.recorders, rules
        return kind(*common, layout=layout, directions=given.directions, has_bias=given.has_bias)


def _joined(given: KernelArguments, layers: list[_Layer]) -> tuple[Tensor, ...]:
    """What the kernel would have returned for the whole stack."""
    output, *finals = layers[-1].run.outputs
    if len(layers) > 1:
        by_state = zip(*(layer.run.outputs[1:] for layer in layers), strict=True)
        finals = [torch.cat(states) for states in by_state]
    return given.time_first(output), *finals


def _keep(call: FusedCall, given: KernelArguments, layers: list[_Layer]) -> None:
    """Saves what the backends need of each layer. On standby, only the replay is used."""
    spec, first = call.spec, layers[0].run
    # One-timestep calls are replayed all at once, which is quicker than reading each.
    reads = not spec.is_standby and call.layout.steps > 1 and _may_read(spec.groups)
    readers = [reader_for(layer.run) if reads else None for layer in layers]
    replays = not spec.is_standby and (spec.groups != {"state"} or None in readers)
    saved = []
    for layer, reader in zip(layers, readers, strict=True):
        # The user cannot change the tensors between the layers, so they need no check.
        ran, keep = layer.run, call.saved.keep
        x = keep(ran.x) if layer is layers[0] else ran.x.detach()
        output = keep(ran.outputs[0]) if layer is layers[-1] else ran.outputs[0].detach()
        if reader is not None:  # it may have touched the node of each timestep
            for node in direction_nodes(ran.outputs[0], call.directions):
                next_edges(node)
        slots = {key_of(tensor): slot for slot, tensor in enumerate(ran.outputs)}
        keys = LayerKeys(layer.first_node, [*map(key_of, ran.initial)], slots)
        # They hold oneDNN's whole workspace, which is too much for a health check's `reach`.
        needs_gates = replays and (reader is None or "values" in spec.groups)
        gates = onednn_gates(ran.outputs[0]) if needs_gates else None
        saved.append(SavedLayer(x, [*map(keep, ran.initial)], output, keys, gates, reader))
    on_onednn = suits_onednn(first.x, first.initial, call.layout.is_ragged)
    is_needed = replays or spec.copies
    weights = SavedWeights.shared(
        call.target, given.weights, TRACER.passes.begun, is_needed=is_needed, on_onednn=on_onednn
    )
    call.keep(saved, weights)


def _may_read(groups: frozenset[str]) -> bool:
    """Whether a backend could serve these groups. The others need the replay anyway."""
    return "state" in groups and groups <= {"state", "reach", "values"}
