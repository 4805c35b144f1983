"""The safetensors file of a saved step. docs/incidents.md lists what is in it."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sidecar.terms.errors import UsageError

from .._base.devices import bytes_of
from .._graph.nodes import Key
from .arguments import CannotSave
from .boundary import ReachedCall
from .snapshot import MOST_BYTES, TOO_LARGE, CallSnapshot

_VERSION = 1
_HEADER, _DIGEST = "grad-sidecar", "sha256"


class SavedCall(msgspec.Struct, frozen=True):
    """One outermost call. Its tensors are named `call.N.input.K`, `.output.K` and so on."""

    module: str
    arguments: Any
    needs_grad: list[bool]
    on_host: list[bool]
    """For each input: it was on the CPU, as lengths are even when the model is not."""
    strides: list[list[int]]
    """The strides of each input, as another memory layout may round differently."""
    links: dict[int, tuple[int, int]]
    """For an input that an earlier call returned: that call's number, and the output's."""
    autocast: dict[str, str]
    python_random: Any
    numpy_random: Any


class Header(msgspec.Struct, frozen=True):
    """Everything in the file that is not a tensor."""

    version: int
    model: str
    step: int
    loss_scale: float | None
    in_eval: list[str]
    calls: list[SavedCall]


@dataclass(frozen=True, slots=True)
class SavedStep:
    """A step to be saved. Its tensors may still be on a device."""

    tensors: dict[str, Tensor]
    in_eval: list[str]
    calls: list[SavedCall]

    @classmethod
    def of(cls, model_calls: list[ReachedCall]) -> "SavedStep":
        """Collects the snapshots of a step's calls. Raises CannotSave if any is missing."""
        snapshots = [each.call.snapshot for each in model_calls if each.call.snapshot is not None]
        if not snapshots or len(snapshots) < len(model_calls):
            raise CannotSave("no call of the model was seen from its start")
        for snapshot in snapshots:
            if snapshot.obstacle is not None:
                raise CannotSave(snapshot.obstacle)
        model = snapshots[0].model
        tensors = {f"state.{name}": tensor for name, tensor in model.tensors.items()}
        made: dict[Key | None, tuple[int, int]] = {}
        calls = []
        for n, (snapshot, model_call) in enumerate(zip(snapshots, model_calls, strict=True)):
            parts: dict[str, dict[Any, Tensor]] = {
                "input": dict(enumerate(snapshot.inputs)),
                "output": snapshot.outputs,
                "target": dict(enumerate(snapshot.targets)),
                "grad": model_call.grads,
                "random": snapshot.random.tensors,
            }
            for part, some in parts.items():
                tensors |= {f"call.{n}.{part}.{key}": tensor for key, tensor in some.items()}
            calls.append(_saved_call(snapshot, made))
            made |= {key: (n, k) for k, key in snapshot.output_keys.items()}
        if sum(tensor.nbytes for tensor in tensors.values()) > MOST_BYTES:
            raise CannotSave(TOO_LARGE)
        return cls(tensors, model.in_eval, calls)

    def to_bytes(self, on_host: list[Tensor], model: str, step: int, scale: float | None) -> bytes:
        """The file's bytes, given a host copy of each of `tensors`."""
        copies = (each.clone(memory_format=torch.contiguous_format) for each in on_host)
        tensors = dict(zip(self.tensors, copies, strict=True))
        header = Header(_VERSION, model, step, scale, self.in_eval, self.calls)
        text = json.dumps(msgspec.to_builtins(header))  # unlike msgspec, it keeps a NaN argument
        return safetensors.torch.save(tensors, {_HEADER: text, _DIGEST: _digest(text, tensors)})


def _saved_call(snapshot: CallSnapshot, made: dict[Key | None, tuple[int, int]]) -> SavedCall:
    keys, (name, numbers, *rest) = snapshot.input_keys, snapshot.random.numpy
    return SavedCall(
        module=snapshot.path,
        arguments=snapshot.arguments,
        needs_grad=[key is not None for key in keys],
        on_host=[each.is_cpu for each in snapshot.inputs],
        strides=[list(each.stride()) for each in snapshot.inputs],
        links={k: made[key] for k, key in enumerate(keys) if key in made},
        autocast=snapshot.autocast,
        python_random=snapshot.random.python,
        numpy_random=[name, numbers.tolist(), *rest],
    )


def _digest(header: str, tensors: dict[str, Tensor]) -> str:
    """Safetensors has no checksum, and a changed bit would give other gradients in silence."""
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        digest.update(bytes_of(tensors[name]).numpy().data)
    return digest.hexdigest()


def load(file: str | os.PathLike[str]) -> tuple[Header, dict[str, Tensor]]:
    """Reads a saved step. Raises UsageError if it is not one, or is damaged."""
    if not os.path.isfile(file):
        raise UsageError(
            f"{file} is not a file. Give one from a run's saved/ folder: the `file` column of "
            "run.incidents() is relative to the run"
        )
    try:
        with safetensors.safe_open(os.fspath(file), framework="pt") as opened:
            metadata = opened.metadata() or {}
            tensors = {name: opened.get_tensor(name) for name in list(opened.keys())}
    except safetensors.SafetensorError as error:
        raise UsageError(f"{file} is damaged, or is not a safetensors file: {error}") from None
    if _HEADER not in metadata:
        raise UsageError(f"{file} is not a saved incident. Those come from --incidents save")
    if metadata.get(_DIGEST) != _digest(metadata[_HEADER], tensors):
        raise UsageError(f"{file} is damaged: its checksum does not match. Copy it again")
    fields = json.loads(metadata[_HEADER])
    if fields["version"] > _VERSION:
        raise UsageError(f"{file} was saved by a newer grad-sidecar. Upgrade this one")
    return msgspec.convert(fields, Header, str_keys=True), tensors
