"""With `incidents="save"`: copies the weights, inputs, targets and random state of every step."""

import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._base.private import eager, hidden_from_modes, is_plain, transforming, without_function_modes
from .._base.private_provenance import set_outermost_mode
from .._graph.nodes import Key, key_of
from .._intercept.process import TRACER
from .._sites.index import SiteIndex
from .saved_file import VERSION, CannotSave, Header, SavedCall, encode

MOST_BYTES = 256 << 20
_TOO_LARGE = f"its data would take more than {MOST_BYTES >> 20} MiB"
_COMPARISON = re.compile(
    r"loss$|cross_entropy|^kl_div$|^cosine_similarity$|^(__r?)?sub(tract|__)?$"
)
_RandomState: TypeAlias = tuple[dict[str, Tensor], Any, Any]
"""The states of the generators: torch's by type of device, Python's, and numpy's."""


class ModelState(NamedTuple):
    """A copy of a model's state, taken before the first forward call of a step."""

    tensors: dict[str, Tensor]
    """Its parameters and buffers, by path."""
    in_eval: list[str]
    """The paths of the modules in evaluation mode."""


@dataclass(frozen=True, slots=True)
class CallSnapshot:
    """Copies of what one outermost call took and returned."""

    path: str
    model: ModelState
    random: _RandomState
    arguments: Any
    autocast: dict[str, str]
    """The type that autocast uses on each type of device where it is on."""
    inputs: list[Tensor]
    outputs: dict[int, Tensor]
    input_keys: list[Key | None]
    """None for an input that needs no gradient."""
    output_keys: dict[int, Key]
    targets: list[Tensor] = field(default_factory=list)
    """The loss's targets (labels), copied between this call and the next call or backward pass."""


def named_tensors(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    """Each module's own parameters and buffers, under the module's path."""
    for path, module in modules:
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        yield from ((f"{path}.{name}", tensor) for name, tensor in own)


def modules_of(index: SiteIndex) -> list[tuple[str, nn.Module]]:
    """The model's modules with their paths."""
    return [(path, each.module) for each, path in index.paths.items() if each.module is not None]


class TargetCopier(TorchFunctionMode):
    """Copies the targets that the loss compares with a model's outputs, until its next call."""

    def __init__(self) -> None:
        self._targets: list[Tensor] | None = None

    def copy_into(self, targets: list[Tensor] | None) -> None:
        """Starts appending a copy of each loss target to `targets`. None stops the copying."""
        self._targets = targets
        set_outermost_mode(self, targets is not None)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not is_dynamo_compiling():
            self._copy_target(getattr(function, "__name__", ""), [*args, *(kwargs or {}).values()])
        return function(*args, **kwargs or {})

    @eager
    def _copy_target(self, name: str, arguments: list[Any]) -> None:
        """If a loss or subtraction has one operand that needs no gradient, copies that operand."""
        if name == "backward":  # the mode itself is taken out at the next call of the model
            self._targets = None
        if self._targets is None or not _COMPARISON.search(name) or transforming():
            return
        with without_function_modes():
            pair = [each for each in arguments if isinstance(each, Tensor)][:2]
            given = [each for each in pair if not each.requires_grad]
            if len(pair) == 2 and len(given) == 1 and is_plain(given[0]):
                self._targets.append(hidden_from_modes(given[0].clone))


class Snapshots:
    """Takes a snapshot around each outermost call of one model."""

    def __init__(self, index: SiteIndex) -> None:
        self._index = index
        self.is_enabled = True
        """False once no more files will be saved."""
        self._model: tuple[int, ModelState | str] | None = None
        """(Backward passes completed at the time, the model's copy or why it was not copied)."""
        self._random: _RandomState = {}, None, None
        self.targets = TargetCopier()

    def before_call(self) -> None:
        """Saves the random state before a call and, once per step, the model's tensors."""
        self.targets.copy_into(None)
        if not (self.is_enabled and torch.is_grad_enabled()):
            return
        tensors = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            tensors["cuda"] = torch.cuda.get_rng_state()
        self._random = tensors, random.getstate(), np.random.get_state()
        if self._model is None or self._model[0] != TRACER.passes.completed:
            self._model = None  # free the old copy before making the new one
            self._model = TRACER.passes.completed, self._copy_model()

    def _copy_model(self) -> ModelState | str:
        modules = modules_of(self._index)
        tensors = dict(named_tensors(modules))
        if not all(map(is_plain, tensors.values())):
            return "its weights are sharded, or not ordinary tensors"
        if sum(tensor.nbytes for tensor in tensors.values()) > MOST_BYTES:
            return _TOO_LARGE
        copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        return ModelState(copies, [path for path, module in modules if not module.training])

    def after_call(
        self, path: str, module: nn.Module, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> CallSnapshot | str | None:
        """The snapshot of the call that has just returned, or why it cannot be saved."""
        if not self.is_enabled or self._model is None:
            return None
        model, inputs = self._model[1], list[Tensor]()
        if isinstance(model, str):
            return model
        try:
            arguments = encode(_without_defaults(module, list(args), kwargs), inputs)
        except CannotSave as obstacle:
            return str(obstacle)
        plain = {k: each for k, each in enumerate(outputs) if is_plain(each)}
        if sum(each.nbytes for each in (*inputs, *plain.values())) > MOST_BYTES:
            return _TOO_LARGE
        snapshot = CallSnapshot(
            path,
            model,
            self._random,
            arguments,
            autocast={
                kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
                for kind in ("cpu", "cuda")
                if torch.is_autocast_enabled(kind)
            },
            inputs=[each.detach().clone() for each in inputs],
            outputs={k: each.detach().clone() for k, each in plain.items()},
            input_keys=[key_of(each) if each.requires_grad else None for each in inputs],
            output_keys={k: key_of(each) for k, each in plain.items() if each.grad_fn},
        )
        self.targets.copy_into(snapshot.targets)
        return snapshot


def _without_defaults(module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Drops the arguments that are `forward`'s defaults, which may be impossible to save."""
    defaults = list(getattr(module.forward, "__defaults__", None) or ())
    while args and defaults and args[-1] is defaults.pop():
        args.pop()
    named = getattr(module.forward, "__kwdefaults__", None) or {}
    return [args, {k: value for k, value in kwargs.items() if named.get(k, named) is not value}]


def gather_step(
    calls: list[tuple[CallSnapshot | str | None, dict[int, Tensor]]],
    model_name: str,
    step: int,
    scale: float | None,
) -> tuple[Header, dict[str, Tensor]]:
    """Builds a saved step's header and tensors from each call's snapshot and output gradients.

    The tensors may still be on a device. Raises CannotSave if any call has no snapshot.
    """
    if not calls or any(snapshot is None for snapshot, _ in calls):
        raise CannotSave("no call of the model was seen from its start")
    tensors: dict[str, Tensor] = {}
    made: dict[Key | None, tuple[int, int]] = {}
    saved_calls = []
    for n, (snapshot, grads) in enumerate(calls):
        if not isinstance(snapshot, CallSnapshot):
            raise CannotSave(snapshot)
        if n == 0:
            model = snapshot.model
        parts: dict[str, dict[Any, Tensor]] = {
            "input": dict(enumerate(snapshot.inputs)),
            "output": snapshot.outputs,
            "target": dict(enumerate(snapshot.targets)),
            "grad": grads,
            "random": snapshot.random[0],
        }
        for part, some in parts.items():
            tensors |= {f"call.{n}.{part}.{key}": tensor for key, tensor in some.items()}
        saved_calls.append(_saved_call(snapshot, made))
        made |= {key: (n, k) for k, key in snapshot.output_keys.items()}
    tensors |= {f"state.{name}": tensor for name, tensor in model.tensors.items()}
    if sum(tensor.nbytes for tensor in tensors.values()) > MOST_BYTES:
        raise CannotSave(_TOO_LARGE)
    return Header(VERSION, model_name, step, scale, model.in_eval, saved_calls), tensors


def _saved_call(snapshot: CallSnapshot, made: dict[Key | None, tuple[int, int]]) -> SavedCall:
    keys, (_, python_random, numpy_random) = snapshot.input_keys, snapshot.random
    return SavedCall(
        module=snapshot.path,
        arguments=snapshot.arguments,
        needs_grad=[key is not None for key in keys],
        on_host=[each.is_cpu for each in snapshot.inputs],
        strides=[list(each.stride()) for each in snapshot.inputs],
        links={k: made[key] for k, key in enumerate(keys) if key in made},
        autocast=snapshot.autocast,
        python_random=python_random,
        numpy_random=numpy_random,
    )
