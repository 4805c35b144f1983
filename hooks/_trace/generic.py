"""The call of a module that is not built in, or of `tap`."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._base.private import base_of, number, version
from .._base.trees import Path
from . import passes
from .calls import Call, listen, listeners
from .graph import key_of
from .sequences import Place
from .tracks import Plan, Track


class _View:
    """An output that is a view. Changed in place, it leaves the graph, and its base stays."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._base = (base.shape, base.stride())
        self._view = (view.shape, view.stride(), view.storage_offset() - base.storage_offset())
        self._probe = view.detach()
        self._probe.data = view.new_empty(0)  # shares the version counter, and holds no memory
        self._version = version(self._probe)

    def changed(self) -> bool:
        return version(self._probe) != self._version

    def within(self, base_grad: Tensor) -> tuple[Tensor, Tensor]:
        whole = base_grad.new_empty_strided(*self._base).copy_(base_grad)
        return whole, whole.as_strided(*self._view)


class GenericCall(Call):
    """A slot is a family, and the paths under which one tensor was passed or returned."""

    __slots__ = ("linear", "states", "views")

    def __init__(self, track: Track, plan: Plan, place: Place) -> None:
        super().__init__(track, plan, place)
        self.states: dict[Path, Tensor] = {}
        self.views: dict[tuple[Path, ...], _View] = {}
        self.linear: Tensor | None = None
        """The input of an nn.Linear that is called on a whole sequence."""

    def observe(self, outputs: list[tuple[Path, Tensor]]) -> None:
        for paths, tensor in distinct(outputs):
            if number(tensor.grad_fn) < self.place.lo:
                others = listeners(tensor.grad_fn)
                if any(c.track is self.track and at == tensor.output_nr for c, _, at in others):
                    self.track.repeated.update(paths)
            listen(self, ("output", paths), tensor)
            base = base_of(tensor)
            if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
                self.views[paths] = _View(tensor, base)
                listen(self, ("base", paths), base)
        self.place.outputs = [(path, key_of(tensor)) for path, tensor in outputs]
        if self.plan.statistics:
            self._keep_states(outputs)

    def _keep_states(self, outputs: list[tuple[Path, Tensor]]) -> None:
        """Only a loop's: holding every module's output would cost the memory of a second pass."""
        track = self.track
        pending, track.pending = track.pending, ()
        if not (self.plan.named or track.history.longest > 1):
            weak = [(path, weakref.ref(tensor), version(tensor)) for path, tensor in outputs]
            track.pending = (weakref.ref(self), weak)
            return
        self.states = {path: self.keeper.keep(tensor) for path, tensor in outputs}
        first = pending[0]() if pending else None
        if first is None:
            return
        for path, ref, before in pending[1]:
            if (tensor := ref()) is not None and version(tensor) == before:
                first.states[path] = first.keeper.keep(tensor)

    def receive(self, now: passes.Pass, slot: Any, grad: Tensor) -> Tensor:
        family, paths = slot
        view = self.views.get(paths) if self.views and family != "input" else None
        if view is not None and view.changed() != (family == "base"):
            return grad
        if view is None or family != "base":
            return self._take(now, family, paths, grad)
        whole, part = view.within(grad)
        new = self._take(now, "output", paths, part)
        if new is part:
            return grad
        part.copy_(new)
        return whole

    def _take(self, now: passes.Pass, family: str, paths: tuple[Path, ...], grad: Tensor) -> Tensor:
        arrival, recorded, before = now.arrival(self), self.track in now.recorded, grad
        if not now.creates_graph:
            if family == "input":
                grad = before = arrival.replaced.pop(paths, grad)
            for steerer in self.plan.steerers:
                grad = steerer.transform(now, self, family, paths, grad)
        if recorded and grad is not before and family == "output" and "reach" in self.plan.groups:
            arrival.unruled[paths] = before
        for path in paths if recorded else ():
            if grad is not before:
                arrival.changed[family, path] = differs(before, grad)
            if family == "output":
                super().receive(now, path, grad)
        return grad

    def release(self) -> None:
        super().release()
        self.states, self.linear = {}, None


def is_plain_linear(module: Any) -> bool:
    names = [name for name, _ in module.named_parameters()]
    return type(module).forward is nn.Linear.forward and names in (["weight", "bias"], ["weight"])


def differs(before: Tensor, after: Tensor) -> Tensor:
    return (before != after) & ~(torch.isnan(before) & torch.isnan(after))


def distinct(tensors: list[tuple[Path, Tensor]]) -> list[tuple[tuple[Path, ...], Tensor]]:
    """Each tensor once, with all its paths."""
    if len(tensors) == 1:
        return [((tensors[0][0],), tensors[0][1])]
    found: dict[int, tuple[tuple[Path, ...], Tensor]] = {}
    for path, tensor in tensors:
        found[id(tensor)] = ((*found.get(id(tensor), ((),))[0], path), tensor)
    return list(found.values())
