"""Traces one call of a custom module: any whose `forward` is not that of a torch RNN or cell."""

from typing import Any

from torch import Tensor

from sidecar.terms.guards import own_errors

from .._base.private import cached_weights, next_node_id, node_id
from .._base.signatures import keyword_positions
from .._base.trees import Path, outputs_in, tensors_in
from .._graph.call_order import OrderToken
from .._graph.module_call import ModuleCall, is_plain_linear
from .._graph.nodes import Key, key_of
from .._graph.sequences import CallPosition
from .._graph.targets import Builtin, CustomModule
from . import cell_subclasses
from .contexts import context_for
from .linking import link
from .patches import Function
from .running import CallContext, RunningCall
from .tracer import TRACER


def ordered_arguments(function: Function, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """All arguments, with those given by keyword in the order of the signature."""
    if not kwargs:
        return tuple(args)
    named = sorted(zip(keyword_positions(function, len(args), kwargs), kwargs, strict=True))
    return (*args, *(kwargs[name] for _, name in named))


def is_part_of_cell(context: CallContext, calls: list[RunningCall]) -> bool:
    """Whether a module is only a part of a custom cell, such as one of its Linear layers.

    It is if it has always been called once per call of the cell. Its sequence can then be no longer
    than the cell's, so it need not be traced unless the user named it.
    """
    target, plan = context.target, context.plan
    if not calls or plan.spec.named or plan.spec.is_root or plan.rewriter is not None:
        return False
    caller, outer = calls[-1], calls[-1].target
    if not (isinstance(target, CustomModule) and isinstance(outer, CustomModule)):
        return False
    is_cell = outer.history.longest > 1 and outer.has_state and outer.has_visible_output
    is_in_cell = is_cell or caller.is_cell_part
    if not is_in_cell or context.is_checkpointed or target.history.longest > 1:
        return False
    return outer is not target and not target.repeats_within(outer, caller.serial)


class CustomForward:
    """Traces one call. It is made just before `forward` runs, and `finish` gets the output."""

    def __init__(self, context: CallContext, call: RunningCall) -> None:
        self._context, self._first_node = context, next_node_id()
        args, kwargs = call.args, call.kwargs
        self._inputs = tensors_in(args)
        if kwargs:
            positions = keyword_positions(call.function, len(args), kwargs)
            for position, value in zip(positions, kwargs.values(), strict=True):
                self._inputs += tensors_in(value, (position,))
        self._input_keys: list[tuple[Path, Key]] = []
        if "inputs" in context.plan.spec.groups:  # now: the module may change them in place
            self._input_keys = [(path, key_of(x)) for path, x in self._inputs if x.requires_grad]
        if call.rewrite is not None:
            call.args, call.kwargs = call.rewrite.rewrite_arguments((args, kwargs), self._inputs)

    def finish(self, call: Any, output: Any) -> Any:
        """The `AfterForward` hook: links the call to its sequence, and hooks its outputs."""
        if not call.ran_kernel:
            try:
                return self._finish(call, output)
            except own_errors() as error:
                self._context.plan.fail(error)
        return None

    def _finish(self, running: RunningCall, output: Any) -> Any:
        target, rewrite = self._context.target, running.rewrite
        context: CallContext | None = self._context
        if isinstance(target, Builtin):
            arguments = ordered_arguments(running.function, running.args, running.kwargs)
            adopted = cell_subclasses.trace_as_lstm_cell(
                self._context, rewrite, self._first_node, arguments, output
            )
            if adopted is not None:
                return adopted
            context = context_for(cell_subclasses.treat_as_custom(target))
        if context is None:
            return output
        target, spec = context.target, context.plan.spec
        assert isinstance(target, CustomModule)
        if rewrite is not None:
            output = rewrite.rewrite_output(output, self._first_node)
        if not (spec.named or target.look_for_state()):
            return output
        outputs = outputs_in(output)
        position, order_token = self._link(context, target, outputs)
        if position is None or context.first_pass is not None:
            return output

        rules = rewrite.rules if rewrite else None
        recorders = context.plan.recorders
        call = ModuleCall(target, position, spec, recorders, rules, order_token=order_token)
        position.inputs = self._input_keys
        if rewrite is not None:
            rewrite.connect(call)
        outputs = [(path, tensor) for path, tensor in outputs if tensor.grad_fn is not None]
        call.hook_outputs(TRACER.passes, outputs)
        try:
            self._keep(call, outputs)
        except own_errors() as error:
            context.plan.fail_recording(error)
        return output

    def _link(
        self, context: CallContext, target: CustomModule, outputs: list[tuple[Path, Tensor]]
    ) -> tuple[CallPosition | None, OrderToken | None]:
        """Finds the call's position in its sequence. None if no output needs a gradient."""
        for names in context.plan.spec.names:
            names.note("input", [path for path, _ in self._inputs])
            names.note("output", [path for path, _ in outputs])
        for weight in cached_weights().values():
            if weight is not None and weight.grad_fn is not None:
                target.history.cached_weights.add(node_id(weight.grad_fn))
        edges = [context.edge(tensor) for _, tensor in outputs]
        shape = None
        for (_, tensor), edge in zip(outputs, edges, strict=True):
            if edge is not None:
                shape = () if tensor.is_nested else tuple(tensor.shape)
                break
        target.has_visible_output = shape is not None
        nodes = self._first_node, next_node_id()
        if not self._may_be_site(context, target):
            return link(context, nodes, shape, (), ())
        inputs = (context.edge(tensor) for _, tensor in self._inputs)
        weight_source = target.history.weight_sources.of_module(target.module, TRACER.passes.begun)
        return link(context, nodes, shape, inputs, edges, weight_source)

    def _may_be_site(self, context: CallContext, target: CustomModule) -> bool:
        """Whether the module repeats within its caller, or that caller cannot be a site."""
        spec, calls = context.plan.spec, TRACER.thread.calls
        if spec.named or spec.is_root:
            return True
        # An untraced caller, such as a library's wrapper, can never be the site.
        around = next((each for each in reversed(calls[:-1]) if each.context is not None), None)
        if around is None:
            return True
        caller = around.target
        if target.repeats_within(caller, around.serial):
            return True
        if not isinstance(caller, CustomModule):
            return False
        return not (caller.has_visible_output and caller.has_state)

    def _keep(self, call: ModuleCall, outputs: list[tuple[Path, Tensor]]) -> None:
        """Saves the forward values and parameter keys that the chosen signals need."""
        spec, module = call.spec, call.target.module
        if spec.statistics:
            call.keep_outputs(TRACER.passes, outputs)
            if "reach" in spec.groups:
                call.keep_cell_input(self._inputs)
        if "params" in spec.groups:
            call.position.parameters = _parameters_in_use(module)
            if spec.timed and is_plain_linear(module) and self._inputs:
                call.linear_input = call.saved.keep(self._inputs[0][1])


def _parameters_in_use(module: Any) -> list[tuple[str, Key]]:
    """The name and key of each parameter now. FSDP and `functional_call` swap them later."""
    found = {name: key_of(each) for name, each in module.named_parameters() if each.requires_grad}
    if not cached_weights():
        return list(found.items())
    for prefix, inner in module.named_modules():
        if prefix:
            prefix += "."
        for (owner, name), weight in cached_weights().items():
            if owner == id(inner) and weight is not None and weight.requires_grad:
                # The calls use the cached weight, and only their sum reaches the original.
                original = f"{prefix}parametrizations.{name}."
                found = {each: key for each, key in found.items() if not each.startswith(original)}
                found[prefix + name] = key_of(weight)
    return list(found.items())
