"""Cheaply logs the calls of torch's RNN modules and cells, on steps that are not recorded.

Such a step is needed only if it turns out to be an incident. So a logged call only keeps references
to its kernel's arguments and results, and its gradients arrive through hooks that run no Python. On
the rare step that is needed, `link_logged` turns the log into ordinary calls.

The log can only chain a cell's calls that pass the state straight on. A target that does anything
else is traced from then on.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from sidecar.terms.guards import own_errors
from sidecar.terms.reasons import DropReason

from .._base.devices import capturing, uses_cuda
from .._base.private import (
    TAKE_HOOKS,
    TENSOR_HOOKS,
    Node,
    children,
    eager,
    next_node_id,
    node_id,
    version,
)
from .._base.private_kernels import is_ordinary
from .._graph.backward import BackwardPass
from .._graph.builtin_call import FINAL_H, OUTPUT, BuiltinCall, CellCall, SavedLayer
from .._graph.calls import CallGradients
from .._graph.nodes import hold_sources
from .._graph.saved import InPlace
from .._graph.sequences import CallPosition, Sequence
from .._graph.stack_call import StackCall
from .._graph.targets import Builtin, Fused, Target
from .._graph.weights import SavedWeights
from .cells import states_of
from .fused import KernelArguments
from .patches import Function
from .plans import Plan
from .tracer import TRACER

_Weights = dict[Sequence, SavedWeights | None]
_LOGGED = "sidecar.logged"
_ONE_STEP = (1,)
_STATES = (((FINAL_H, 0),), ((FINAL_H + 1, 0),))  # (slot, output) of `h`, and of `c`
_CALLS_PER_HOLD = 128  # see `limit_recursion`
_UNLIKE = "its calls were unlike those of the recorded steps"


def new_log(target: Target, plan: Plan) -> Function | None:
    """Returns a function that runs a target's `forward` and logs it. None if it must be traced."""
    if not (isinstance(target, Builtin) and _can_log(target, plan)):
        return None
    forward = type(target.module).forward
    log = CallLog(target, plan, TRACER.wrappers.unwrap(forward) or forward)
    return log.call_layers if isinstance(target, Fused) else log.call_cell


def _can_log(target: Builtin, plan: Plan) -> bool:
    """Whether a target's calls can be logged, judging by the steps that were traced."""
    if not target.has_torch_forward or target.must_be_traced:
        return False
    in_place, history, module = target.in_place, target.history, target.module
    if not plan.spec.is_standby or plan.rewriter is not None or module is None or children(module):
        return False
    weights_change = InPlace.SEEN in (in_place.weights_before, in_place.weights_after)
    if in_place.tensors is not InPlace.NEVER or weights_change or history.indirect:
        return False
    if isinstance(target, Fused):  # the dropout masks between its layers would be lost
        return history.longest == 1 and not (module.dropout and module.num_layers > 1)
    # For an RNNCell, the log would hold more than autograd does.
    return len(target.family.gates) > 1


class LoggedCall:
    """One logged call. Its node's metadata owns it, so it holds only detached outputs."""

    __slots__ = ("args", "c_is_total", "index", "log", "order", "outputs", "sequence", "versions")

    log: "CallLog"
    sequence: Sequence
    index: int
    args: Any
    """The arguments of the kernel."""
    outputs: tuple[Tensor, ...]
    """What the kernel returned, detached."""
    versions: tuple[int, int]
    """The first weight's version counter, and the sum of those of the input and the outputs."""
    order: Tensor | None
    """For a packed batch: the `sorted_indices`."""
    c_is_total: bool


class CallLog:
    """Runs the `forward` of one built-in, and logs its kernel's call."""

    def __init__(self, target: Builtin, plan: Plan, forward: Function) -> None:
        self.target, self.plan = target, plan
        self._thread, self._forward = TRACER.thread, forward
        self._arrive = TRACER.passes.arrived.__setitem__
        self._last_nodes = range(0)
        self._last_state = (0, 0)
        """The `id` of `h` and of `c` as the last call returned them."""
        self._sequence = Sequence()
        self._pass_number = -1

    @eager
    def call_cell(self, module: Any, x: Tensor, state: Any) -> Any:
        """Runs and logs a cell's `forward`. This is hot code, so it avoids Python calls."""
        given: Any = (state,) if isinstance(state, Tensor) else state
        goes_on = (
            isinstance(given, tuple | list)
            and (id(given[0]), id(given[-1])) == self._last_state
            and (node := given[0].grad_fn) is not None
            and node_id(node) in self._last_nodes
            and torch.is_grad_enabled()
        )
        if not (goes_on or self._begins_sequence(given)):
            return self._forward(module, x, state)
        first_node = next_node_id()
        kernel_call = self._thread.kernel_call = []
        try:
            result = self._forward(module, x, state)
        finally:
            self._thread.kernel_call = None
        try:
            args, made = kernel_call
            states: Any = (made,) if isinstance(made, Tensor) else made
            h, c = states[0], states[-1]
            if h.grad_fn is None:
                return result
            call, shapes = LoggedCall(), self._sequence.shapes
            call.log, call.sequence, call.index, call.args = self, self._sequence, len(shapes), args
            call.outputs = (*map(Tensor.detach, states),)
            call.c_is_total = c.grad_fn is not h.grad_fn
            call.versions = version(args[2]), version(args[0]) + sum(map(version, states))
            shapes.append(_ONE_STEP)
            h.grad_fn.metadata[_LOGGED] = call
            for tensor, slots in zip(states, _STATES, strict=False):
                # The node takes over the tensor's hooks. `register_prehook` would run Python.
                setattr(tensor, TENSOR_HOOKS, {0: partial(self._arrive, (call, slots))})
                getattr(tensor.grad_fn, TAKE_HOOKS)(tensor)
                setattr(tensor, TENSOR_HOOKS, None)
                if call.index and not call.index % _CALLS_PER_HOLD:
                    hold_sources(tensor.grad_fn)
            if goes_on and (getattr(given[0], TENSOR_HOOKS) or getattr(given[-1], TENSOR_HOOKS)):
                # The user's hook may change the gradient, so read it again after that hook.
                self._hook(given[0].grad_fn.metadata[_LOGGED], given, FINAL_H)
            self._last_nodes, self._last_state = range(first_node, next_node_id()), (id(h), id(c))
        except own_errors() as error:
            self._give_up(error)
        return result

    @eager
    def call_layers(self, module: Any, x: Any, state: Any) -> Any:
        """Runs and logs the `forward` of nn.LSTM, GRU or RNN. Each call is its own sequence."""
        if not self._begins_sequence((state,) if isinstance(state, Tensor) else state):
            return self._forward(module, x, state)
        first_node = next_node_id()
        kernel_call = self._thread.kernel_call = []
        try:
            result = self._forward(module, x, state)
        finally:
            self._thread.kernel_call = None
        try:
            args, made = kernel_call
            output = made[0]
            if output.grad_fn is not None and output.numel():
                call = output.grad_fn.metadata[_LOGGED] = LoggedCall()
                call.log, call.sequence, call.index, call.args = self, self._sequence, 0, args
                call.outputs, call.order = (output.detach(),), getattr(x, "sorted_indices", None)
                weights = args[3 if isinstance(x, PackedSequence) else 2]
                call.versions = version(weights[0]), version(args[0]) + version(output)
                self._hook(call, made, OUTPUT)
                self._last_nodes = range(first_node, next_node_id())
        except own_errors() as error:
            self._give_up(error)
        return result

    def _hook(self, call: LoggedCall, tensors: Any, first_slot: int) -> None:
        """Adds hooks that put the gradients of a call's tensors into `Passes.arrived`."""
        by_node: dict[Node, tuple[tuple[int, int], ...]] = {}
        for slot, tensor in enumerate(tensors, first_slot):
            by_node[tensor.grad_fn] = (*by_node.get(tensor.grad_fn, ()), (slot, tensor.output_nr))
        for node, slots in by_node.items():
            node.register_prehook(partial(self._arrive, (call, slots)))

    def _give_up(self, error: Exception | None = None) -> None:
        """Switches this target to full tracing. The log of this step stays incomplete."""
        TRACER.passes.why_log_is_incomplete, self.target.must_be_traced = _UNLIKE, True
        TRACER.registry.invalidate([self.target])
        if error is not None:
            self.plan.fail_recording(error)

    def _begins_sequence(self, state: Any) -> bool:
        """Starts a new sequence and returns True, if this call can be logged as its first."""
        if not torch.is_grad_enabled():
            return False
        passes = TRACER.passes
        is_loggable = is_ordinary() and not (uses_cuda() and capturing())
        if self._pass_number == passes.begun:  # it may depend on the last call in some other way
            for tensor in state if isinstance(state, tuple | list) else ():
                node = getattr(tensor, "grad_fn", None)
                if node is not None and node_id(node) >= self._last_nodes.start:
                    is_loggable = False
        if not is_loggable:
            self._give_up()
            return False
        self._sequence, self._pass_number = Sequence(), passes.begun
        self.target.last_called = passes.begun
        return True


def keep_logged_weights(backward: BackwardPass) -> None:
    """Copies the logged calls' weights now. On a GPU, an incident shows only after the update."""
    for call, _ in backward.logged:
        _weights_of(call, backward.logged_weights)


def link_logged(backward: BackwardPass) -> str | None:
    """Adds the logged calls that a pass reached to `backward.reached`, as ordinary calls.

    Returns the reason why some are missing, or None.
    """
    grads: dict[LoggedCall, dict[int, Tensor | None]] = {}
    for (logged, slots), arrived in backward.logged.items():
        outputs = arrived if isinstance(arrived, tuple) else (arrived,)
        grads.setdefault(logged, {}).update((slot, outputs[k]) for slot, k in slots)
    for logged, by_slot in grads.items():
        if (call := _as_call(logged, backward.logged_weights)) is None:
            backward.why_log_is_incomplete = DropReason.CHANGED_IN_PLACE
            continue
        gradients = backward.reached[call] = CallGradients(is_recorded=True)
        for slot, grad in by_slot.items():
            if grad is not None:
                call.receive(gradients, (max(len(call.layers) - 1, 0), slot), grad)
    backward.release_logged()
    return backward.why_log_is_incomplete


def logged_calls_at(nodes: list[Node]) -> list[BuiltinCall]:
    """The logged calls of a graph that backward has not been through, as ordinary calls."""
    weights: _Weights = {}
    logged = (node.metadata.get(_LOGGED) for node in nodes)
    calls = (_as_call(each, weights) for each in logged if each is not None and each.args)
    return [call for call in calls if call is not None]


def _weights_of(call: LoggedCall, known: _Weights) -> SavedWeights | None:
    """Copies of the weights of a call's sequence. None if they have been changed or freed."""
    target, sequence = call.log.target, call.sequence
    if sequence not in known:
        flat = KernelArguments.of(call.args).weights if isinstance(target, Fused) else call.args[2:]
        known[sequence] = None
        if version(flat[0]) == call.versions[0] and flat[0].untyped_storage().nbytes():
            no_pass = -1 - sequence.serial  # so that no later call shares them
            known[sequence] = SavedWeights.shared(target, flat, no_pass, is_needed=True)
        else:
            target.must_be_traced = True
    return known[sequence]


def _as_call(logged: LoggedCall, known: _Weights) -> BuiltinCall | None:
    """Builds the call that tracing would have made. None if its tensors were changed in place."""
    target, plan, args, outputs = logged.log.target, logged.log.plan, logged.args, logged.outputs
    sequence, weights = logged.sequence, _weights_of(logged, known)
    if weights is None or sum(map(version, (args[0], *outputs))) != logged.versions[1]:
        target.must_be_traced = True
        return None
    position = CallPosition(0, 0, sequence, logged.index)
    about: Any = target, position, plan.spec, plan.recorders, None
    if not isinstance(target, Fused):
        cell = CellCall(*about)
        cell.values, cell.c_is_total = outputs, logged.c_is_total
        initial = [state.detach() for state in states_of(args[1])]
        cell.keep([SavedLayer(args[0].detach(), initial, outputs[0], None)], weights)
        return cell
    given = KernelArguments.of(args)
    layout = given.layout(logged.order)
    sequence.shapes[:] = [(layout.steps,)]
    call = StackCall(*about, layout=layout, directions=given.directions, has_bias=given.has_bias)
    call.batch_first, call.lowest = given.batch_first, given.lowest_trained_layer()
    x, *initial = (each.detach() for each in (given.x, *given.initial))
    kept = given.time_first(x), initial, weights
    call.keep_whole(kept, given.time_first(outputs[0]), None, None)
    return call
