"""The modules of a model, and their paths as the user thinks of them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from sidecar.terms.errors import UsageError

from .._base.modules import unwrap
from .._base.private import children


class Placed(NamedTuple):
    """A module and where it is in the model."""

    path: str
    module: nn.Module
    parent: nn.Module | None


def tree(roots: Iterable[tuple[str, nn.Module]], preferred: Collection[str]) -> list[Placed]:
    """Lists each module once, parents first. A shared one gets a `preferred` path, or its first."""
    found: dict[int, Placed] = {}
    stack = [Placed(path, root, None) for path, root in roots][::-1]
    while stack:
        path, module, parent = stack.pop()
        module = unwrap(module)
        if id(module) not in found or any(f"{name}.".startswith(f"{path}.") for name in preferred):
            found[id(module)] = Placed(path, module, parent)
            for name, child in reversed(list(children(module).items())):
                if child is not None:
                    stack.append(Placed(f"{path}.{name}" if path else name, child, module))
    return list(found.values())


def parts(model: Any) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
    """Splits the user's `model` argument into named modules and named tensors."""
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
            raise UsageError(f"the tensor {name!r} has no gradient: call .requires_grad_() on it")
    return (
        {name: part for name, part in model.items() if isinstance(part, nn.Module)},
        {name: part for name, part in model.items() if isinstance(part, Tensor)},
    )
