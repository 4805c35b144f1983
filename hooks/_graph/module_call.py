"""A call of a custom module, a tap or a loop's iteration, with hooks on its tensors."""

import weakref
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from sidecar.terms.guards import own_errors

from .._base.private import base_of, is_plain, node_id, version
from .._base.trees import Path
from .backward import Passes
from .call_order import OrderToken
from .calls import Call, CallGradients
from .memory import StateSummary
from .names import Side
from .node_hooks import hook_tensor, receivers_of
from .nodes import key_of
from .targets import Custom

Paths: TypeAlias = tuple[Path, ...]
"""The paths under which one tensor was passed or returned."""
Slot: TypeAlias = tuple[Side | Literal["base"], Paths]


class _View:
    """An output that is a view of another tensor.

    If the user changes it in place, its node drops out of the graph and our hook never fires. Its
    gradient is then cut out of the gradient of its base.
    """

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._base = (base.shape, base.stride())
        self._view = (view.shape, view.stride(), view.storage_offset() - base.storage_offset())
        self._probe = view.detach()
        self._probe.data = view.new_empty(0)  # shares the version counter, and holds no memory
        self._version = version(self._probe)

    def has_changed(self) -> bool:
        """Whether the view or its base has been changed in place."""
        return version(self._probe) != self._version

    def within(self, base_grad: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of the base's gradient, and the view's part of that copy."""
        whole = base_grad.new_empty_strided(*self._base).copy_(base_grad)
        return whole, whole.as_strided(*self._view)


class ModuleCall(Call):
    """A call with a hook on each output. Its gradients are kept by the output's path."""

    __slots__ = ("_order_token", "_views", "cell_input", "linear_input", "passed_on", "values")
    target: Custom

    def __init__(self, *args: object, order_token: OrderToken | None) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self._order_token = order_token
        self._views: dict[Paths, _View] = {}
        self.values: dict[Path, Tensor] = {}
        """The outputs, if statistics need them."""
        self.passed_on: Paths = ()
        """The outputs that an earlier call made, and that this one only returned again."""
        self.cell_input: Tensor | None = None
        """A cell's input `x`, in which a health check looks for padding."""
        self.linear_input: Tensor | None = None
        """The input of an nn.Linear that is called on a whole sequence."""

    def hook_outputs(self, passes: Passes, outputs: list[tuple[Path, Tensor]]) -> None:
        """Hooks each output, so that its gradient goes to `receive`. All must have a `grad_fn`."""
        for paths, tensor in distinct(outputs):
            if node_id(tensor.grad_fn) < self.position.first_node and self._is_known(tensor):
                self.passed_on += paths
            hook_tensor(passes, self, ("output", paths), tensor)
            base = base_of(tensor)
            if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
                self._views[paths] = _View(tensor, base)
                hook_tensor(passes, self, ("base", paths), base)
        self.position.outputs = [(path, key_of(tensor)) for path, tensor in outputs]

    def _is_known(self, tensor: Tensor) -> bool:
        return any(
            call.target is self.target and output == tensor.output_nr
            for call, _, output in receivers_of(tensor.grad_fn)
        )

    def keep_outputs(self, passes: Passes, outputs: list[tuple[Path, Tensor]]) -> None:
        """Keeps the output values, if the module is named or has been seen in a loop.

        Keeping those of every module would double the activations' memory. So a first call's
        outputs are held weakly, and are kept only if a second call follows.
        """
        target = self.target
        keep_last, target.keep_last_outputs = target.keep_last_outputs, None
        if self.spec.named or target.history.longest > 1 or "values" in self.spec.groups:
            if self.must_summarise(passes, [tensor for _, tensor in outputs]):
                is_checked = "reach" in self.spec.groups
                summaries = {path: StateSummary.of(each, is_checked) for path, each in outputs}
                self.values = self.position.summarise(summaries)
            else:
                self.values = {path: self.saved.keep(tensor) for path, tensor in outputs}
            if keep_last is not None:
                keep_last()
            return
        call_ref = weakref.ref(self)
        refs = [(path, weakref.ref(tensor), version(tensor)) for path, tensor in outputs]

        def keep_after_all() -> None:
            call = call_ref()
            for path, ref, then in refs:
                tensor = ref()
                if call is not None and tensor is not None and version(tensor) == then:
                    call.values[path] = call.saved.keep(tensor)

        target.keep_last_outputs = keep_after_all

    def must_summarise(self, passes: Passes, states: list[Tensor]) -> bool:
        """Whether to keep summaries of these states: memory is short, and summaries will do."""
        if not self.spec.may_summarise or self.spec.timed or self.rules is not None:
            return False
        return all(map(is_plain, states)) and not passes.has_room_for(sum(x.nbytes for x in states))

    def keep_cell_input(self, inputs: list[tuple[Path, Tensor]]) -> None:
        """Keeps a cell's input: its first argument that the previous call did not make."""
        previous = self.position.previous
        if previous is None or self.position.sequence.is_large:
            return
        for _, tensor in inputs:
            node = tensor.grad_fn
            if node is None or not previous.first_node <= node_id(node) < previous.end_node:
                self.cell_input = tensor.detach()
                return

    def has_changed_view(self) -> bool:
        """Whether an output is a view that was changed in place."""
        return any(view.has_changed() for view in self._views.values())

    def receive(self, gradients: CallGradients, slot: Slot, grad: Tensor) -> Tensor:
        side, paths = slot
        view = self._views.get(paths) if side != "input" else None
        is_changed_view = view is not None and view.has_changed()
        if side != "base":
            return grad if is_changed_view else self._take(gradients, side, paths, grad)
        if view is None or not is_changed_view:
            return grad
        whole, part = view.within(grad)
        new = self._take(gradients, "output", paths, part)
        if new is part:
            return grad
        part.copy_(new)
        return whole

    def _take(self, gradients: CallGradients, side: Side, paths: Paths, grad: Tensor) -> Tensor:
        """Applies the rules to one tensor's gradient, keeps the result, and returns it."""
        before = grad
        if self.rules is not None:
            before, grad = self.rules.apply(side, paths, grad)
        if not gradients.is_recorded:
            return grad
        try:
            if grad is not before:
                changed = differs(before, grad)
                gradients.changed.update({(side, path): changed for path in paths})
                if side == "output" and "reach" in self.spec.groups:
                    gradients.before_rules[paths] = before
            if side == "output":
                gradients.grads.update(dict.fromkeys(paths, self.saved.keep(grad)))
        except own_errors() as error:
            gradients.failure = error
        return grad

    def release(self) -> None:
        super().release()
        if self.position.summaries is not None:
            self.values.clear()  # the sequence holds it too
        self.values, self.cell_input, self.linear_input = {}, None, None


def is_plain_linear(module: Any) -> bool:
    """Whether a module is an nn.Linear with nothing added."""
    names = [name for name, _ in module.named_parameters()]
    return type(module).forward is nn.Linear.forward and names in (["weight", "bias"], ["weight"])


def differs(before: Tensor, after: Tensor) -> Tensor:
    """Which elements differ. A NaN that stays one does not."""
    return (before != after) & ~(torch.isnan(before) & torch.isnan(after))


def distinct(tensors: list[tuple[Path, Tensor]]) -> list[tuple[Paths, Tensor]]:
    """Each tensor once, with all its paths."""
    found: dict[int, tuple[Paths, Tensor]] = {}
    for path, tensor in tensors:
        earlier = found[id(tensor)][0] if id(tensor) in found else ()
        found[id(tensor)] = (*earlier, path), tensor
    return list(found.values())
