"""Adds autograd nodes to a call in the forward pass, so that rules can edit its gradients later.

Rules include `clamp`, surrogate gradients, and `route` (adds a timestep's gradient to a parameter).
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.private import node_id, version
from .._base.trees import Path, Substitution, map_tensors, tensors_in
from .._graph.calls import Call
from .._graph.module_call import Paths, distinct
from .._graph.node_hooks import hook_tensor
from .._graph.nodes import Key, key_of
from .._graph.placeholders import PlaceholderGraph
from .._graph.protocols import CallRewrite, LayerSpec, Rewriter
from .._graph.spec import CaptureSpec
from .._graph.targets import CustomModule, Target
from .._intercept.process import TRACER
from .layers import SteeredLayer
from .rules import Replace, Route, Surrogate
from .ruleset import RuleSet
from .steered_call import CallValues, InputSpec, SteeredCall


def overwrites_input(site: str) -> str:
    """The message for a module that changes, in place, an input with a rule on it."""
    return (
        f"site {site!r} changes its input in place, so no rule can act on that input. Make the "
        "operation out of place, or steer the output before it"
    )


class TargetRules(Rewriter):
    """The rules of one or more handles for one target."""

    def __init__(self, target: Target, rulesets: tuple[RuleSet, ...]) -> None:
        self.target, self.rulesets = target, rulesets
        self.path = rulesets[0].index.paths[target]
        matches = [match for ruleset in rulesets for match in ruleset.matches(target)]
        self.rules = list(dict.fromkeys(match.rule for match in matches))
        self.layers = {match.site.layer for match in matches}
        self.routes = [rule for rule in self.rules if isinstance(rule, Route)]
        self.surrogate = next((rule for rule in self.rules if isinstance(rule, Surrogate)), None)
        self.reads_values = any(isinstance(rule, Replace | Surrogate) for rule in self.rules)
        self.adds_gradient = bool(self.surrogate or self.routes)
        """Whether a surrogate or route gives a gradient to a tensor that may otherwise get none."""

    def join(self, later: Rewriter) -> Rewriter:
        assert isinstance(later, TargetRules)
        return TargetRules(self.target, self.rulesets + later.rulesets)

    def begin(self, spec: CaptureSpec, placeholders: PlaceholderGraph | None) -> CallRewrite:
        return _Rewrite(self, spec, placeholders, SteeredCall(self.rulesets, CallValues()))


class _Alias(NamedTuple):
    """A view of an input. Its node gets only the gradient that this call sends to that input."""

    paths: Paths
    tensor: Tensor
    version: int


@dataclass(eq=False, repr=False)
class _Rewrite(CallRewrite):
    """Rewrites one call. `CallRewrite` describes the methods."""

    _of: TargetRules
    _spec: CaptureSpec
    _placeholders: PlaceholderGraph | None
    """Set in the first, `no_grad` pass of a reentrant checkpoint, which builds no real graph."""
    rules: SteeredCall
    _inputs: list[Tensor] | None = None
    """The input tensors of a custom module, if it may be a site."""
    _aliases: list[_Alias] = field(default_factory=list)
    _added_keys: list[tuple[Path, Key]] = field(default_factory=list)
    """The keys of the inputs that require a gradient only because of a rule."""
    _substitution: Substitution | None = None

    def note_arguments(self, arguments: tuple[Any, ...]) -> None:
        if self._of.reads_values:
            self.rules.values.inputs = _snapshot(arguments)

    def note_output(self, output: Any) -> None:
        if self._of.reads_values:
            self.rules.values.output = _snapshot(output)

    def for_kernel(self) -> CallRewrite:
        rules = SteeredCall(self._of.rulesets, self.rules.values)
        return _Rewrite(self._of, self._spec, self._placeholders, rules)

    def rewrite_input(self, x: Tensor) -> Tensor:
        routes = self._of.routes
        if not routes:
            return x
        tied: Tensor = RouteNode.apply(self.rules, routes, x, *(route.to for route in routes))  # type: ignore[no-untyped-call]
        if self._placeholders is not None:
            self._placeholders.add([tied], [x])
        return tied

    def steers(self, layer: LayerSpec) -> bool:
        first = layer.index * layer.directions
        return not self._of.layers.isdisjoint(range(first, first + layer.directions))

    def run_layer(
        self, layer: LayerSpec, x: Tensor, initial: list[Tensor], weights: list[Any]
    ) -> tuple[Tensor, ...]:
        return SteeredLayer(layer, self.rules, x.device.type).apply(x, initial, weights)

    def rewrite_arguments(self, arguments: Any, tensors: list[tuple[Path, Tensor]]) -> Any:
        of = self._of
        if isinstance(of.target, CustomModule) and not (self._spec.named or of.target.has_state):
            return arguments  # it cannot be a site
        self._inputs = [tensor for _, tensor in tensors]
        given: dict[int, Tensor] = {}
        acts_on_inputs = of.adds_gradient or any(rule.touches_inputs() for rule in of.rules)
        if acts_on_inputs and self._placeholders is None:
            for paths, tensor in distinct(tensors):
                if not (tensor.is_floating_point() and (tensor.requires_grad or of.adds_gradient)):
                    continue
                source = tensor
                if not tensor.requires_grad:
                    source = tensor.detach().requires_grad_()
                    self._added_keys += [(path, key_of(source)) for path in paths]
                alias = self.rewrite_input(source) if of.routes else source.view_as(source)
                self._aliases.append(_Alias(paths, alias, version(alias)))
                if tensor.requires_grad or of.routes:
                    given[id(tensor)] = alias
        if not given:
            return arguments
        self._substitution = Substitution(lambda tensor: given.get(id(tensor), tensor))
        return self._substitution.apply(arguments)

    def rewrite_output(self, output: Any, first_node: int) -> Any:
        of, inputs = self._of, self._inputs
        if inputs is None:
            return output
        if self._placeholders is not None:
            if of.adds_gradient:
                made = [tensor for _, tensor in tensors_in(output)]
                self._placeholders.add(made, [*made, *inputs])
            return output
        if any(version(alias.tensor) != alias.version for alias in self._aliases):
            if self._spec.named:
                raise RuntimeError(overwrites_input(of.path))
            self.rules.overwrote_input = True  # an error only if it turns out to be a site
        if of.rules:
            output = map_tensors(output, lambda tensor: _with_own_node(tensor, first_node))
        if of.surrogate is not None:
            output = self._through_surrogate(output)
        return output

    def _through_surrogate(self, output: Any) -> Any:
        """Passes a module's floating-point outputs through a `SurrogateNode`."""
        aliases = self._aliases
        outputs = [t for _, t in distinct(tensors_in(output)) if t.is_floating_point()]
        if not outputs or not aliases:
            raise TypeError(
                f"{self._of.surrogate!r} needs site {self._of.path!r} to take and to return a "
                "floating-point tensor: no other kind can carry a gradient"
            )
        specs = [InputSpec(each.paths, each.tensor.shape, each.tensor.dtype) for each in aliases]
        sources = [alias.tensor for alias in aliases]
        new = SurrogateNode.apply(self.rules, specs, *sources, *outputs)  # type: ignore[no-untyped-call]
        copies = {id(old): tensor for old, tensor in zip(outputs, new, strict=True)}
        return map_tensors(output, lambda tensor: copies.get(id(tensor), tensor))

    def connect(self, call: Call) -> None:
        for alias in self._aliases:
            hook_tensor(TRACER.passes, call, ("input", alias.paths), alias.tensor)
        if "inputs" in call.spec.groups:
            call.position.inputs = [*call.position.inputs, *self._added_keys]

    def close(self) -> None:
        if self._substitution is not None:
            self._substitution.undo()


class RouteNode(torch.autograd.Function):
    """An identity on a call's input, whose backward also gives each `route.to` its gradient.

    The gradient goes through autograd, not straight into `.grad`, so that DDP's hooks fire.
    """

    @staticmethod
    def forward(ctx: Any, rules: SteeredCall, routes: list[Route], x: Tensor, *_: Tensor) -> Tensor:
        ctx.rules, ctx.routes = rules, routes
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        routed = {}
        if (reached := ctx.rules.reached()) is not None:
            routed = ctx.rules.pending(reached[0]).routed
        return None, None, grads[0], *(routed.pop(route, None) for route in ctx.routes)


class SurrogateNode(torch.autograd.Function):
    """Connects a module's outputs to its inputs, even if the module is not differentiable.

    It takes the inputs and then the outputs, and returns copies of the outputs.
    """

    @staticmethod
    def forward(
        ctx: Any, rules: SteeredCall, inputs: list[InputSpec], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rules, ctx.inputs = rules, inputs
        return tuple(tensor.clone() for tensor in tensors[len(inputs) :])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        sent: list[Tensor | None] = [None] * len(ctx.inputs)
        reached = ctx.rules.reached()
        if reached is not None and not reached[0].creates_graph:
            for action in ctx.rules.surrogates(*reached):
                for k, made in enumerate(action.surrogate(list(grads), ctx.inputs)):
                    if made is not None:
                        # The input's hook replaces the input's whole gradient with this one.
                        sent[k] = action.pending.replaced[ctx.inputs[k].paths] = made
        return None, None, *sent, *grads


def _snapshot(value: Any) -> Any:
    return map_tensors(value, lambda tensor: tensor.detach().clone())


def _with_own_node(tensor: Tensor, first_node: int) -> Tensor:
    """Returns a view of an output that predates this call, so that each call hooks its own node."""
    if tensor.grad_fn is not None and node_id(tensor.grad_fn) < first_node:
        return tensor.view_as(tensor)
    return tensor
