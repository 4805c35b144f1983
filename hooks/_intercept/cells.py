"""Runs and traces one call of the kernel of nn.LSTMCell, nn.GRUCell or nn.RNNCell."""

from typing import Any

from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.private import next_node_id
from .._graph.builtin_call import CELL_C, CELL_H, FINAL_H, CellCall, LayerKeys, SavedLayer
from .._graph.memory import StateSummary
from .._graph.node_hooks import hook_tensor
from .._graph.nodes import key_of
from .._graph.protocols import CallRewrite, LayerSpec
from .._graph.targets import Builtin, Target
from .._graph.weights import SavedWeights
from .linking import link_builtin
from .patches import Function
from .running import CallContext
from .tracer import TRACER


def states_of(state: Any) -> list[Tensor]:
    """`h`, or `h` and `c`, as a list."""
    return [state] if isinstance(state, Tensor) else list(state)


def as_state(states: Any) -> Any:
    """The reverse of `states_of`: what a kernel takes, and a cell returns."""
    return states if len(states) > 1 else states[0]


def layer_spec(target: Target, kernel: Function) -> LayerSpec:
    """Describes a cell to steering, as a layer of one timestep."""

    def run_cell(x: Tensor, initial: list[Tensor], weights: list[Any]) -> tuple[Tensor, ...]:
        return tuple(states_of(kernel(x, as_state(initial), *weights)))

    assert isinstance(target, Builtin)
    return LayerSpec(target, run_cell, 0, None)


def run(context: CallContext, rewrite: CallRewrite | None, kernel: Function, args: Any) -> Any:
    """Runs and traces the kernel."""
    first_node = next_node_id()
    layer = layer_spec(context.target, kernel) if rewrite and context.first_pass is None else None
    if rewrite and layer and rewrite.steers(layer):
        x, state, *weights = args
        states = rewrite.run_layer(layer, rewrite.rewrite_input(x), states_of(state), weights)
        result = as_state(states)
    else:
        result = kernel(*args)
        states = (result,) if isinstance(result, Tensor) else result
    try:
        trace(context, rewrite, first_node, args, states)
    except own_errors() as error:
        context.plan.fail(error)
    return result


def trace(
    context: CallContext,
    rewrite: CallRewrite | None,
    first_node: int,
    args: Any,
    states: tuple[Tensor, ...],
) -> None:
    """Links and hooks a call that has returned `states`."""
    plan, h = context.plan, states[0]
    given = args[0], args[1] if len(states) > 1 else args[1:2], args[2:]
    steps = h.requires_grad if context.first_pass is None else context.edge(h) is not None
    position = link_builtin(context, first_node, int(steps), given, states)
    if position is None:
        return
    rules = rewrite.rules if rewrite else None
    call = CellCall(context.target, position, plan.spec, plan.recorders, rules)
    hook_tensor(TRACER.passes, call, CELL_H, h)
    hooks_see_states = rules is None
    if len(states) > 1:
        hook_tensor(TRACER.passes, call, CELL_C, states[1])
        # On CUDA one node makes both states, and only the maths gives the total gradient of c.
        call.c_is_total = states[1].grad_fn is not h.grad_fn
        hooks_see_states &= call.c_is_total
    if not plan.recorders:
        return
    try:
        needs_replay = not (hooks_see_states and plan.spec.groups <= {"state"})
        if rules is None and _must_summarise(context, states, needs_replay):
            slots = zip((CELL_H, CELL_C), states, strict=False)
            position.summarise({slot: StateSummary.of(state, False) for slot, state in slots})
            return
        if plan.spec.statistics:
            call.values = call.saved.keep_all(states)
        if needs_replay:
            _keep_for_replay(call, given, states)
    except own_errors() as error:
        plan.fail_recording(error)


def _must_summarise(context: CallContext, states: tuple[Tensor, ...], needs_replay: bool) -> bool:
    """Whether keeping a call's states would take too much memory."""
    spec = context.plan.spec
    if not spec.may_summarise:
        return False
    if not context.is_checkpointed:
        # Autograd holds the states anyway, and a gated cell's graph is larger than its gradients.
        has_gates = len(context.target.family.gates) > 1  # type: ignore[attr-defined]
        if needs_replay or (spec.is_standby and has_gates):
            return False
    return not TRACER.passes.has_room_for(len(states) * states[0].nbytes)


def _keep_for_replay(call: CellCall, given: Any, states: tuple[Tensor, ...]) -> None:
    (x, initial, weights), spec, keep = given, call.spec, call.saved.keep
    keys = None
    if "reach" in spec.groups:
        slots = {key_of(state): FINAL_H + k for k, state in enumerate(states)}
        keys = LayerKeys(call.position.first_node, [*map(key_of, initial)], slots)
    h = call.values[0] if call.values else keep(states[0])
    is_needed = not spec.is_standby
    saved = SavedWeights.shared(call.target, weights, TRACER.passes.begun, is_needed=is_needed)
    call.keep([SavedLayer(keep(x), call.saved.keep_all(initial), h, keys)], saved)
