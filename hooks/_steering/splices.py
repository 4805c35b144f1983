"""Nodes that steering adds to the graph around a call, where there would be none to hook."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._base.private import number, version
from .._base.trees import Path, replace, tensors_in
from .._trace import passes
from .._trace.calls import Call, listen
from .._trace.generic import distinct
from .._trace.graph import Key, key_of
from .._trace.tracks import Plan, Track
from .rules import Route, Surrogate


def snapshot(value: Any) -> Any:
    return replace(value, lambda _, tensor: tensor.detach().clone())


def overwrites_input(site: str) -> str:
    return (
        f"site {site!r} changes its input in place, so no rule can act on that input. Make the "
        "operation out of place, or steer the output before it"
    )


class Tether:
    """Ties an input to the parameters of routes, so that DDP sees their gradients arrive."""

    def __init__(self, routes: list[Route]) -> None:
        self.routes = routes
        self.call: Call | None = None

    @classmethod
    def of(cls, track: Track, plan: Plan) -> "Tether | None":
        rules = (rule for steerer in plan.steerers for rule in steerer.rules_of(track))
        routes = [rule for rule in rules if isinstance(rule, Route)]
        return cls(routes) if routes else None

    def tie(self, x: Tensor) -> Tensor:
        return _Tied.apply(self, x, *(route._to for route in self.routes))  # type: ignore[no-any-return, no-untyped-call]


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tether: Tether, x: Tensor, *targets: Tensor) -> Tensor:
        ctx.tether = tether
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        now, tether = passes.current(), ctx.tether
        arrival = now.arrivals.get(tether.call) if now is not None else None
        routed = {} if arrival is None else arrival.routed
        return (None, grads[0], *(routed.pop(route, None) for route in tether.routes))


class _Bridge(torch.autograd.Function):
    """Leads from a module's outputs to its inputs, whether or not the module itself does."""

    @staticmethod
    def forward(ctx: Any, state: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        return tuple(tensor.clone() for tensor in tensors[len(state.inputs) :])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        now, state = passes.current(), ctx.state
        sent: list[Tensor | None] = [None] * len(state.inputs)
        active = now is not None and state.call is not None and not now.creates_graph
        for steerer in state.call.plan.steerers if active else ():
            for action in steerer.surrogates(now, state.call):
                for k, made in enumerate(action.surrogate(list(grads), state.inputs)):
                    if made is not None:
                        # The input's own hook puts it in place of all that arrives there.
                        sent[k] = action.arrival.replaced[state.inputs[k].paths] = made
        return (None, *sent, *grads)


class Splice:
    """Gives each input of a call a node of its own, which gets just what this call sends to it."""

    def __init__(self, track: Track, plan: Plan, inputs: list[tuple[Path, Tensor]]) -> None:
        rules = [rule for steerer in plan.steerers for rule in steerer.rules_of(track)]
        self._name = plan.steerers[0].paths[track]
        self._surrogate = next((rule for rule in rules if isinstance(rule, Surrogate)), None)
        self._tether = Tether.of(track, plan)
        self._bridge = SimpleNamespace(call=None, inputs=[])
        self._aliases: list[tuple[tuple[Path, ...], Tensor, int]] = []
        self._given: dict[int, Tensor] = {}
        self.keys: list[tuple[Path, Key]] = []
        """Of the inputs that have a gradient only because of a rule."""
        self._steered, self._named, self._overwritten = bool(rules), plan.named, False
        self.adds_gradient = bool(self._surrogate or self._tether)
        if not (self._surrogate or self._tether or any(r._touches_inputs() for r in rules)):
            return
        for paths, tensor in distinct(inputs):
            if not tensor.is_floating_point():
                continue
            source = tensor
            if not tensor.requires_grad:
                if not self.adds_gradient:
                    continue
                source = tensor.detach().requires_grad_()
                self.keys += [(path, key_of(source)) for path in paths]
            alias = source.view_as(source) if self._tether is None else self._tether.tie(source)
            self._aliases.append((paths, alias, version(alias)))
            if tensor.requires_grad or self._tether is not None:
                self._given[id(tensor)] = alias

    def given(self, _: Path, tensor: Tensor) -> Tensor:
        return self._given.get(id(tensor), tensor)

    def returned(self, output: Any, start: float) -> Any:
        self._overwritten = any(version(alias) != before for _, alias, before in self._aliases)
        if self._overwritten and self._named:
            raise RuntimeError(overwrites_input(self._name))
        if self._steered:
            # A tensor that is only passed on needs a node per call, or every call's rule hits it.
            older = [t for _, t in tensors_in(output) if t.grad_fn and number(t.grad_fn) < start]
            views = {id(tensor): tensor.view_as(tensor) for tensor in older}
            output = replace(output, lambda _, tensor: views.get(id(tensor), tensor))
        if self._surrogate is None:
            return output
        outputs = [t for _, t in distinct(tensors_in(output)) if t.is_floating_point()]
        if not outputs or not self._aliases:
            raise TypeError(
                f"{self._surrogate!r} needs site {self._name!r} to take and to return a "
                "floating-point tensor: no other kind can carry a gradient"
            )
        self._bridge.inputs = [
            SimpleNamespace(paths=paths, shape=alias.shape, dtype=alias.dtype)
            for paths, alias, _ in self._aliases
        ]
        aliases = [alias for _, alias, _ in self._aliases]
        new = _Bridge.apply(self._bridge, *aliases, *outputs)  # type: ignore[no-untyped-call]
        bridged = {id(old): tensor for old, tensor in zip(outputs, new, strict=True)}
        return replace(output, lambda _, tensor: bridged.get(id(tensor), tensor))

    def connect(self, call: Call) -> None:
        self._bridge.call, call.overwrote_input = call, self._overwritten
        if self._tether is not None:
            self._tether.call = call
        for paths, alias, _ in self._aliases:
            listen(call, ("input", paths), alias)
