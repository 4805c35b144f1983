"""The private torch APIs for reading the nodes of a graph, and for running them a second time."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sidecar.terms.guards import own_errors

from .private import Node, _saved_attributes, is_plain, pytree

_C: Any = torch._C
# These update running statistics, though their schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")
SIGMOID, TANH, RELU = "SigmoidBackward0", "TanhBackward0", "ReluBackward0"
"""The names of the nodes that `activation_output` can read."""


class OperationMode(TorchDispatchMode):
    """Sees every operation of this thread, and of the backward passes that it starts."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would spend seconds importing the compiler


def tensor_leaves(tree: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def written_by(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operation is about to change in place."""
    parameters = operation._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
    given |= kwargs
    names = [p.name for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    if given.get("training") and "backward" not in operation.name():
        names += _UNDECLARED_WRITES
    return tensor_leaves([given.get(name) for name in names])


def memory_id(tensor: Tensor) -> int:
    """The same number for a tensor and all its views."""
    if tensor.layout != torch.strided:
        return tensor._cdata
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def accumulating_leaf() -> Tensor | None:
    """The tensor whose `.grad` the engine is writing on this thread, if it is writing one."""
    return getattr(_C._current_autograd_node(), "variable", None)


def saved_tensor_hook(node: Node) -> Any:
    """A hook that unpacks a tensor which the node saved, but not ours or `save_on_cpu`'s."""
    for name in _saved_attributes(node.__class__):
        try:
            slots = getattr(node, name)
        except own_errors(RuntimeError):  # already freed, which the engine is about to report
            return None
        for slot in slots if isinstance(slots, tuple) else (slots,):
            hook = getattr(slot, "unpack_hook", None)
            home = getattr(hook, "__module__", None) or ""
            if hook is not None and not home.startswith(("torch.autograd.graph", "sidecar.")):
                return hook
    return None


def activation_output(node: Node) -> Tensor:
    """What an activation returned, which its node keeps until the engine has run it."""
    output: Tensor = node._saved_result
    return output.detach()


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` made a module, or `module.compile()` was called."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def is_compiler_frame(frame: FrameType) -> bool:
    """Whether a frame is the one through which `torch.compile` runs a function."""
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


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
