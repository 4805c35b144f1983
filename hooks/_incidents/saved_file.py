"""The safetensors file of a saved step. docs/incidents.md lists what is in it."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from sidecar.terms.errors import UsageError

from .._base.devices import bytes_of
from .._base.private import is_plain

VERSION = 1
_HEADER, _DIGEST = "grad-sidecar", "sha256"


class CannotSave(Exception):
    """A step cannot be saved. The message says why."""


class SavedCall(msgspec.Struct, frozen=True):
    """One outermost call. Its tensors are named `call.N.input.K`, `.output.K` and so on."""

    module: str
    arguments: Any
    """`[args, kwargs]`, as `encode` gives them. Nothing is pickled."""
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


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """The JSON form of a value. Each tensor is appended to `tensors`, and replaced by its index."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and is_plain(value):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, PackedSequence):
        return {"packed": [encode(item, tensors) for item in value]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [encode(item, tensors) for item in value]}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item, tensors) for key, item in value.items()}}
    raise CannotSave(
        f"an argument is a {type(value).__name__}. Only tensors, numbers, strings, packed "
        "sequences, and plain lists, tuples and dicts of those can be saved"
    )


def decode(encoded: Any, tensors: list[Tensor]) -> Any:
    """The reverse of `encode`."""
    if not isinstance(encoded, dict):
        return encoded
    [(kind, content)] = encoded.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: decode(item, tensors) for key, item in content.items()}
    items = [decode(item, tensors) for item in content]
    if kind == "packed":
        return PackedSequence(*items)
    return {"list": list, "tuple": tuple}[kind](items)


def to_bytes(header: Header, tensors: dict[str, Tensor]) -> bytes:
    """The contents of a file. The tensors must be on the host."""
    tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    fields = msgspec.to_builtins(header, enc_hook=np.ndarray.tolist)
    text = json.dumps(fields)  # unlike msgspec, it keeps a NaN argument
    return safetensors.torch.save(tensors, {_HEADER: text, _DIGEST: _digest(text, tensors)})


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
    if fields["version"] > VERSION:
        raise UsageError(f"{file} was saved by a newer grad-sidecar. Upgrade this one")
    return msgspec.convert(fields, Header, str_keys=True), tensors
