"""The modules of a model, and their paths as the user thinks of them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._base.private import children

# By class name, so that none of these has to be imported: the attribute that holds the real module.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def unwrap(module: nn.Module) -> nn.Module:
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPERS and cls.__module__.startswith("torch."):
            inner = dict(module.named_children()).get(_WRAPPERS[cls.__name__])
            return module if inner is None else unwrap(inner)
    return module


def class_name(module: nn.Module) -> str:
    """Without what FSDP and parametrizations add to it."""
    cls = type(module)
    while cls.__module__.startswith(("torch.distributed.fsdp", "torch.nn.utils.parametrize")):
        cls = cls.__bases__[-1]
    return getattr(module, "original_name", None) if is_scripted(module) else cls.__name__  # type: ignore[return-value]


def is_scripted(module: nn.Module) -> bool:
    return any(cls.__name__ == "ScriptModule" for cls in type(module).__mro__)


def has_own_forward(module: nn.Module | None) -> bool:
    return module is not None and "forward" in vars(module)


def tree(
    roots: Mapping[str, nn.Module], preferred: set[str]
) -> list[tuple[str, nn.Module, nn.Module | None]]:
    """Each module once, with its path and its parent, parents first."""
    found: dict[int, tuple[str, nn.Module, nn.Module | None]] = {}
    stack: list[tuple[str, nn.Module, nn.Module | None]]
    stack = [(path, root, None) for path, root in reversed(list(roots.items()))]
    while stack:
        path, module, parent = stack.pop()
        module = unwrap(module)
        if id(module) not in found or any(f"{name}.".startswith(f"{path}.") for name in preferred):
            found[id(module)] = path, module, parent
            for name, child in reversed(list(children(module).items())):
                if child is not None:
                    stack.append((f"{path}.{name}" if path else name, child, module))
    return list(found.values())


def parts(model: Any) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
    """The modules and the bare tensors of what the user gave as a model."""
    if isinstance(model, nn.Module):
        return {"": unwrap(model)}, {}
    if not isinstance(model, Mapping):
        raise TypeError(
            f"expected an nn.Module, or a dict of named tensors such as {{'w': w}}, "
            f"not a {type(model).__name__}"
        )
    for name, part in model.items():
        if not isinstance(name, str) or not name or not isinstance(part, nn.Module | Tensor):
            raise TypeError(
                f"a dict must map names to tensors or modules, not {name!r} to a "
                f"{type(part).__name__}"
            )
        if isinstance(part, Tensor) and not part.requires_grad:
            raise ValueError(f"the tensor {name!r} has no gradient: call .requires_grad_() on it")
    return (
        {name: part for name, part in model.items() if isinstance(part, nn.Module)},
        {name: part for name, part in model.items() if isinstance(part, Tensor)},
    )
