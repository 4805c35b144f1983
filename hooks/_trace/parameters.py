"""Knowing that a backward pass was a step of a model: one of its parameters got a gradient."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._base.private import identity, own_parameters, revive_hooks
from .._base.trees import tensors_in
from . import passes
from .tracks import Track

if TYPE_CHECKING:
    from .clients import Client


class _Fired:
    """The hook on a parameter. It marks the pass as a step of the model."""

    __torch_unserializable__ = True  # or saving a bare tensor would warn

    def __init__(self, client: "Client", track: Track | None) -> None:
        self.client, self.track = client, track

    def __call__(self, grad: Any) -> None:
        now = passes.current()
        if now is not None and grad is not None:
            now.fired.setdefault(self.client, set()).add(self.track)


def _of(track: Track) -> dict[str, Any]:
    module = track.module()
    return {} if module is None else own_parameters(module)


class Parameters:
    """It keeps no reference to one: even a weak one would make `swap_tensors` raise."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._handles: list[Any] = []
        self._witness: tuple[Track, str, int] | None = None
        """One that is trained, so that the others need not be looked at."""
        self._frozen_at = -1

    def hook_module(self, track: Track) -> None:
        for parameter in _of(track).values():
            if isinstance(parameter, nn.Parameter) and not nn.parameter.is_lazy(parameter):
                self.hook(parameter, track)

    def hook(self, tensor: Tensor, track: Track | None) -> None:
        if any(
            getattr(hook, "client", None) is self._client for hook in revive_hooks(tensor).values()
        ):
            return
        if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_inference():
            return
        frozen = not tensor.requires_grad  # it may be unfrozen later
        if frozen:
            tensor.requires_grad_(True)
        self._handles.append(tensor.register_hook(_Fired(self._client, track)))
        if frozen:
            tensor.requires_grad_(False)
        if len(self._handles) % 1024 == 0:  # a script may make new parameters at every step
            self._handles = [handle for handle in self._handles if handle.hooks_dict_ref()]

    def frozen(self) -> bool:
        if self._witness is not None:
            track, name, _ = self._witness
            if getattr(_of(track).get(name), "requires_grad", False):
                return False
        elif self._frozen_at == passes.begun:
            return True
        trained = (
            (track, name, identity(parameter))
            for track in self._client.paths
            for name, parameter in _of(track).items()
            if parameter is not None and parameter.requires_grad
        )
        self._witness, self._frozen_at = next(trained, None), passes.begun
        return self._witness is None

    def check(self) -> None:
        """`module.to(...)` may have swapped the tensors under our hooks."""
        if self._witness is not None or not self.frozen():
            assert self._witness is not None
            track, name, known = self._witness
            parameter = _of(track).get(name)
            if parameter is not None and identity(parameter) != known:
                self._witness = track, name, identity(parameter)
                for each in self._client.paths:
                    self.hook_module(each)

    def ids(self) -> set[int]:
        parameters = (p for track in self._client.paths for p in _of(track).values())
        return {id(tensor) for tensor in (*parameters, *self._client.tensors.values())}

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def mark_outputs(counters: list["Client"], output: Any) -> None:
    """A frozen model's steps are the passes that reach one of its sites."""
    if not torch.is_grad_enabled():
        return
    for client in counters:
        for _, tensor in tensors_in(output) if client.parameters.frozen() else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(_Fired(client, None))
