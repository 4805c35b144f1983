"""Looks through torch's wrappers (DDP, FSDP, `torch.compile`) at the user's own module."""

from typing import Any

from torch import Tensor, nn

# The attribute in which each wrapper holds the real module. Names spare us the imports.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DDP, FSDP, `torch.compile` and the like."""
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPERS and cls.__module__.startswith("torch."):
            inner = dict(module.named_children()).get(_WRAPPERS[cls.__name__])
            return module if inner is None else unwrap(inner)
    return module


def class_name(module: nn.Module) -> str:
    """The name of a module's class, without what FSDP, parametrizations and TorchScript add."""
    if is_scripted(module):
        return str(getattr(module, "original_name", type(module).__name__))
    cls = type(module)
    while cls.__module__.startswith(("torch.distributed.fsdp", "torch.nn.utils.parametrize")):
        cls = cls.__bases__[-1]
    return cls.__name__


def is_scripted(module: nn.Module | None) -> bool:
    """Whether TorchScript runs a module."""
    return any(cls.__name__ == "ScriptModule" for cls in type(module).__mro__)


def has_own_forward(module: nn.Module | None) -> bool:
    """Whether `forward` has been replaced on the instance."""
    return module is not None and "forward" in vars(module)


def is_callable(module: nn.Module) -> bool:
    """Whether a module has a `forward`. A container such as a ModuleList has none."""
    if is_scripted(module) or has_own_forward(module):
        return True
    return any("forward" in vars(cls) for cls in type(module).__mro__ if cls is not nn.Module)


def parameter_behind(weight: object) -> nn.Parameter | None:
    """The parameter that a computed weight comes from, as MAML's `w - lr * grad` comes from `w`."""
    node: Any = weight.grad_fn if isinstance(weight, Tensor) else None
    while node is not None and node.next_functions:
        node = node.next_functions[0][0]
    leaf = getattr(node, "variable", None)
    return leaf if isinstance(leaf, nn.Parameter) else None
