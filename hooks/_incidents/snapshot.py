"""With `incidents="save"`: copies the weights, inputs and random state of every step."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._base.private import is_plain
from .._graph.nodes import Key, key_of
from .._intercept.process import TRACER
from .._sites.index import SiteIndex
from .arguments import CannotSave, encode
from .targets import TargetCopier

MOST_BYTES = 256 << 20
TOO_LARGE = f"its data would take more than {MOST_BYTES >> 20} MiB"


class RandomState(NamedTuple):
    """The state of the generators that a forward pass may draw from."""

    tensors: dict[str, Tensor]
    """Torch's, by type of device."""
    python: Any
    numpy: Any


class ModelState(NamedTuple):
    """A model before the first call of a step."""

    tensors: dict[str, Tensor]
    """Its parameters and buffers, by path."""
    in_eval: list[str]
    """The paths of the modules in evaluation mode."""


@dataclass(frozen=True, slots=True)
class CallSnapshot:
    """Copies of what one outermost call took and returned."""

    path: str
    model: ModelState
    random: RandomState
    arguments: Any
    """As `arguments.encode` gives them."""
    inputs: list[Tensor]
    input_keys: list[Key | None]
    """None for an input that needs no gradient."""
    outputs: dict[int, Tensor]
    output_keys: dict[int, Key]
    autocast: dict[str, str]
    """The type that autocast uses on each type of device where it is on."""
    obstacle: str | None = None
    """Why the call cannot be saved, if it cannot."""
    targets: list[Tensor] = field(default_factory=list)
    """What the loss compared the outputs with, before the model was called again."""


def named_tensors(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    """Each module's own parameters and buffers, under the module's path."""
    for path, module in modules:
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        yield from ((f"{path}.{name}", tensor) for name, tensor in own)


def modules_of(index: SiteIndex) -> list[tuple[str, nn.Module]]:
    """The model's modules with their paths."""
    return [(path, each.module) for each, path in index.paths.items() if each.module is not None]


class Snapshots:
    """Takes a snapshot around each outermost call of one model."""

    def __init__(self, index: SiteIndex) -> None:
        self._index = index
        self.is_enabled = True
        """False once no more files will be saved."""
        self._model: tuple[int, ModelState | CannotSave] | None = None
        self._random: RandomState | None = None
        self.targets = TargetCopier()

    def before_call(self) -> None:
        """Saves the random state before a call and, once per step, the model's tensors."""
        self.targets.copy_into(None)
        if not (self.is_enabled and torch.is_grad_enabled()):
            return
        tensors = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            tensors["cuda"] = torch.cuda.get_rng_state()
        self._random = RandomState(tensors, random.getstate(), np.random.get_state())
        if self._model is None or self._model[0] != TRACER.passes.completed:
            self._model = None  # free the old copy before making the new one
            self._model = TRACER.passes.completed, self._copy_model()

    def _copy_model(self) -> ModelState | CannotSave:
        modules = modules_of(self._index)
        tensors = dict(named_tensors(modules))
        if not all(map(is_plain, tensors.values())):
            return CannotSave("its weights are sharded, or not ordinary tensors")
        if sum(tensor.nbytes for tensor in tensors.values()) > MOST_BYTES:
            return CannotSave(TOO_LARGE)
        copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        return ModelState(copies, [path for path, module in modules if not module.training])

    def after_call(
        self, path: str, module: nn.Module, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> CallSnapshot | None:
        """The snapshot of the call that has just returned."""
        if not self.is_enabled or self._model is None or self._random is None:
            return None
        model, inputs = self._model[1], list[Tensor]()
        plain = {k: each for k, each in enumerate(outputs) if is_plain(each)}
        try:
            if isinstance(model, CannotSave):
                raise CannotSave(*model.args)
            arguments = encode(_without_defaults(module, list(args), kwargs), inputs)
            if sum(each.nbytes for each in (*inputs, *plain.values())) > MOST_BYTES:
                raise CannotSave(TOO_LARGE)
        except CannotSave as obstacle:
            nothing = ModelState({}, [])
            return CallSnapshot(
                path, nothing, self._random, None, [], [], {}, {}, {}, str(obstacle)
            )
        snapshot = CallSnapshot(
            path,
            model,
            self._random,
            arguments,
            inputs=[each.detach().clone() for each in inputs],
            input_keys=[key_of(each) if each.requires_grad else None for each in inputs],
            outputs={k: each.detach().clone() for k, each in plain.items()},
            output_keys={k: key_of(each) for k, each in plain.items() if each.grad_fn},
            autocast={
                kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
                for kind in ("cpu", "cuda")
                if torch.is_autocast_enabled(kind)
            },
        )
        self.targets.copy_into(snapshot.targets)
        return snapshot


def _without_defaults(module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a caller must give. A default may be something that cannot be saved."""
    defaults = list(getattr(module.forward, "__defaults__", None) or ())
    while args and defaults and args[-1] is defaults.pop():
        args.pop()
    named = getattr(module.forward, "__kwdefaults__", None) or {}
    return [args, {k: value for k, value in kwargs.items() if named.get(k, named) is not value}]
