"""The private torch APIs that loops need. tests/hooks/base/test_private_loops.py pins them."""

import sys
from types import CodeType
from typing import Any

from torch import nn

from .private import Node

COPY_SLICES = "torch::autograd::CopySlices"
"""The node that an in-place change to part of a tensor gives to the whole tensor.

Its edges lead to the tensor as it was, and then to the other operands.
"""
MODULE_INTERNALS = frozenset(vars(nn.Module()))
"""The attributes that torch itself keeps on every module."""


def part_taken(node: Node, output: int) -> Any:
    """The index or offset by which a select, slice or split node took its part. Otherwise None."""
    name = node.name()
    if name.startswith("SelectBackward"):
        return node._saved_dim, node._saved_index
    if name.startswith("SliceBackward"):
        return node._saved_dim, node._saved_start
    if name.startswith(("UnbindBackward", "SplitBackward", "SplitWithSizesBackward")):
        return output
    return None


def buffers_and_children(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's buffers and submodules, read without running any of its code."""
    attributes = object.__getattribute__(module, "__dict__")
    return attributes.get("_buffers", {}), attributes.get("_modules", {})


def compiled_from(code: CodeType) -> CodeType | None:
    """The code that `torch.compile` turned into this one, if it did."""
    utilities = sys.modules.get("torch._dynamo.utils")
    originals = getattr(utilities, "orig_code_map", None)  # the import may be under way
    return None if originals is None else originals.get(code)
