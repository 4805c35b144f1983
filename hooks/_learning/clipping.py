"""Tells whether a script changes its gradients in place between backward and the optimizer's step.

Clipping does so even if the norm is under its bound. The diagnosis uses this to avoid advising
clipping to a script that already clips.
"""

from collections.abc import Iterable

from torch import Tensor

from .._base.private import version


class ClippingWatch:
    """Watches the version counter of the smallest `.grad`, so nothing is read from a GPU.

    It holds no parameter, as even a weak reference to one breaks `swap_tensors`.
    """

    def __init__(self) -> None:
        self.is_seen = False
        self._grad: Tensor | None = None
        self._after_pass = 0

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Called after a pass. Follows one of their gradients until the optimizer steps."""
        grads = (each.grad for each in parameters if each.grad is not None)
        # The tensor itself: a copy that is detached here would not share its counter.
        self._grad = min(grads, key=Tensor.numel, default=None)
        self.after_pass()

    def after_pass(self) -> None:
        if self._grad is not None:
            self._after_pass = version(self._grad)

    def on_optimizer_step(self) -> None:
        grad, self._grad = self._grad, None
        self.is_seen |= grad is not None and version(grad) > self._after_pass
