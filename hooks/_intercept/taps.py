"""`tap`, by which the user marks any tensor as one timestep of a site."""

import sys
from types import FrameType

import torch
from torch import Tensor, nn

from sidecar.terms.guards import own_errors

from .._base.frames import modules_around
from .._base.modules import unwrap
from .._base.private import eager_shell, hidden_from_modes, node_id
from .._graph.events import TapCalled
from .._graph.module_call import ModuleCall
from .._graph.targets import Tap
from .contexts import context_for, plan_for
from .forward import clean_up, finish_hooks, start_hooks
from .linking import link
from .registry import Entry
from .running import CallContext, RunningCall
from .tracer import TRACER


@eager_shell
def tap(tensor: Tensor, name: str) -> Tensor:
    """Makes a tensor one timestep of the site `name`, signal `output`. Use what it returns.

    It does nothing unless `capture`, `watch` or `steer` is open, or under `sidecar run`.
    """
    if torch.compiler.is_dynamo_compiling():
        return tensor
    return hidden_from_modes(tap_inside, sys._getframe(1), tensor, name)


def tap_inside(frame: FrameType, tensor: Tensor, name: str) -> Tensor:
    """`tap`, as called by a frame."""
    if not isinstance(tensor, Tensor) or not isinstance(name, str) or not name:
        raise TypeError(
            f"tap takes a tensor and a name, as in tap(z, 'z'), not a {type(tensor).__name__} "
            f"and {name!r}"
        )
    TRACER.tap_names.add(name)
    if not TRACER.is_open:
        return tensor
    entry = _entry(name, [module for module, _ in modules_around(frame)])
    context = context_for(entry)
    call = RunningCall(entry.target, (tensor,), {}, tap, 0)
    start_hooks(plan_for(entry), call)
    finish_hooks(call, tensor)
    clean_up(call)
    if context is None:
        return tensor
    try:
        return _trace(context, tensor)
    except own_errors() as error:
        context.plan.fail(error)
        return tensor


def _entry(name: str, around: list[nn.Module]) -> Entry:
    """The tap's entry. If it has no plan, the listeners first get `TapCalled`, to adopt it."""
    owner = unwrap(around[-1]) if around else None
    entry = TRACER.registry.entries.get(Tap.key_for(name, owner))
    if entry is None:
        entry = TRACER.registry.add(Tap(name, owner), owner)
    if entry.plan is None:
        assert isinstance(entry.target, Tap)
        modules = [each for each in map(TRACER.find, around) if each is not None]
        for each in modules:
            plan_for(each)  # under `sidecar run`, this finds the model
        is_claimed = any(listener.is_explicit for each in modules for listener in each.listeners)
        TRACER.send_event(TRACER.listeners, TapCalled(entry.target, tuple(around), is_claimed))
    return entry


def _trace(context: CallContext, tensor: Tensor) -> Tensor:
    """Links and hooks one tapped tensor, and returns the tensor that the user is to go on with."""
    plan = context.plan
    if tensor.requires_grad and tensor.is_leaf and context.first_pass is None:
        tensor = tensor.view_as(tensor)  # a leaf's node is shared with every other use of it
    rewrite = context.begin_rewrite()
    if rewrite is not None:
        rewrite.note_arguments((tensor,))
        rewrite.note_output(tensor)
        if tensor.is_floating_point():
            tensor = rewrite.rewrite_input(tensor)
    for names in plan.spec.names:
        names.note("output", [()])
    edge = context.edge(tensor)
    node, shape = 0, None
    if edge is not None:
        node, shape = node_id(edge[0]), tuple(tensor.shape)
    position, token = link(context, (node, node + 1), shape, (), [edge])  # it owns just that node
    if position is None or context.first_pass is not None:
        return tensor
    rules = rewrite.rules if rewrite else None
    call = ModuleCall(context.target, position, plan.spec, plan.recorders, rules, order_token=token)
    call.hook_outputs(TRACER.passes, [((), tensor)])
    if plan.spec.statistics:
        try:
            call.keep_outputs(TRACER.passes, [((), tensor)])
        except own_errors() as error:
            plan.fail_recording(error)
    return tensor
