"""With `incidents="save"`: copies the targets that the loss compares with a model's outputs."""

import re
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._base.private import eager, hidden_from_modes, is_plain, transforming, without_function_modes
from .._base.private_provenance import set_outermost_mode

_COMPARISON = re.compile(
    r"loss$|cross_entropy|^kl_div$|^cosine_similarity$|^(__r?)?sub(tract|__)?$"
)


class TargetCopier(TorchFunctionMode):
    """Sees the script's torch functions between a call of the model and the next."""

    def __init__(self) -> None:
        self._targets: list[Tensor] | None = None

    def copy_into(self, targets: list[Tensor] | None) -> None:
        """Appends each target to a list from now on, or with None stops."""
        self._targets = targets
        set_outermost_mode(self, targets is not None)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not is_dynamo_compiling():
            self._look(getattr(function, "__name__", ""), [*args, *(kwargs or {}).values()])
        return function(*args, **kwargs or {})

    @eager
    def _look(self, name: str, arguments: list[Any]) -> None:
        """A target needs no gradient, and is compared with something that does."""
        if name == "backward":  # the mode itself is taken out at the next call of the model
            self._targets = None
        if self._targets is None or not _COMPARISON.search(name) or transforming():
            return
        with without_function_modes():
            pair = [each for each in arguments if isinstance(each, Tensor)][:2]
            given = [each for each in pair if not each.requires_grad]
            if len(pair) == 2 and len(given) == 1 and is_plain(given[0]):
                self._targets.append(hidden_from_modes(given[0].clone))
