"""The private torch APIs for reading what an autograd node saved, before the engine frees it."""

from typing import Any

from torch import Tensor

from .private import Node, is_plain


def saved_value(node: Node, name: str, default: Any = None) -> Any:
    """A number or a shape that a node saved. A negative axis reads as a huge number."""
    return getattr(node, f"_saved_{name}", default)


def saved_tensor(node: Node, name: str) -> Tensor | None:
    """An ordinary tensor that a node saved. None if unpacking it might run a hook."""
    slot = getattr(node, f"_raw_saved_{name}", None)
    if getattr(slot, "unpack_hook", "unknown") is not None:  # torch 2.9 does not tell
        return None
    tensor = getattr(node, f"_saved_{name}")
    return tensor.detach() if tensor is not None and is_plain(tensor) else None
