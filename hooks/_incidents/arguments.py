"""Encodes a call's arguments as JSON and a list of tensors, so that nothing is pickled."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._base.private import is_plain


class CannotSave(Exception):
    """A step cannot be saved. The message says why."""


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
