"""Tells whether a backward pass is a step of a model: one of its parameters got a gradient."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn

from .._base.private import identity, own_parameters, parameter_table, revive_hooks
from .._base.trees import tensors_in
from .._graph.backward import BackwardPass
from .._graph.forward_hooks import AfterForward, ForwardCall
from .._graph.targets import Target
from .._intercept.process import TRACER

_FEW_HOOKS = 32  # beyond this, dead hooks are pruned: parameters may be new at every step


class _MarkStep:
    """The hook on a parameter. It marks the pass as a step of the model."""

    __torch_unserializable__ = True  # or saving a bare tensor would warn

    def __init__(self, model: object, target: Target | None) -> None:
        self.model, self._target = model, target

    def __call__(self, grad: Any) -> None:
        stack = TRACER.passes.thread.stack  # this runs for each parameter, so it spares a call
        backward = stack[-1] if stack else None
        if backward is None or backward.nested_in:
            backward = TRACER.passes.current()
        if backward is not None and grad is not None:
            backward.trained.setdefault(self.model, set()).add(self._target)
            if isinstance(grad, Tensor) and (meter := backward.meters.get(self.model)) is not None:
                backward.attempt(meter, grad)


def parameters_of(target: Target) -> dict[str, Any]:
    """A target's own parameters, some of which may be None."""
    module = target.module
    return {} if module is None else own_parameters(module)


class StepDetector:
    """Hooks a model's parameters. It holds none, as even a weak reference breaks `swap_tensors`.

    A frozen model has no such hook that fires. Its steps are the passes that reach a site's output.
    """

    def __init__(self, targets: Callable[[], Iterable[Target]]) -> None:
        self._targets = targets
        self._handles: list[Any] = []
        self._prune_at = _FEW_HOOKS
        self._probe: tuple[Target, str, int] | None = None
        """One trainable parameter. While it stays so, the others need not be looked at."""
        self._looked_at = -1

    def trained_in(self, backward: BackwardPass) -> Collection[Target | None]:
        """The modules whose parameters got a gradient. Empty if the pass was not a step."""
        return backward.trained.get(self, ())

    def hook_module(self, target: Target) -> None:
        """Hooks those of a module's own parameters that are not hooked yet."""
        for parameter in parameters_of(target).values():
            if isinstance(parameter, nn.Parameter) and not nn.parameter.is_lazy(parameter):
                self.hook(parameter, target)

    def hook(self, tensor: Tensor, target: Target | None) -> None:
        """Hooks one tensor, also if it is frozen, as it may be unfrozen later."""
        if any(getattr(hook, "model", None) is self for hook in revive_hooks(tensor).values()):
            return
        if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_inference():
            return
        is_frozen = not tensor.requires_grad
        if is_frozen:
            tensor.requires_grad_(True)
        self._handles.append(tensor.register_hook(_MarkStep(self, target)))
        if is_frozen:
            tensor.requires_grad_(False)
        if len(self._handles) >= self._prune_at:
            self._handles = [handle for handle in self._handles if handle.hooks_dict_ref()]
            self._prune_at = _FEW_HOOKS + 2 * len(self._handles)

    def is_frozen(self) -> bool:
        """Whether no parameter requires a gradient."""
        if self._probe is not None:
            target, name, _ = self._probe
            module = target.module
            parameter = None if module is None else own_parameters(module).get(name)
            if parameter is not None and parameter.requires_grad:
                return False
        elif self._looked_at == TRACER.passes.begun:
            return True
        trained = (
            (target, name, identity(parameter))
            for target in self._targets()
            for name, parameter in parameters_of(target).items()
            if isinstance(parameter, Tensor) and parameter.requires_grad
        )
        self._probe, self._looked_at = next(trained, None), TRACER.passes.begun
        return self._probe is None

    def rehook_if_swapped(self) -> None:
        """Hooks the parameters again if `module.to(...)` has swapped their tensors."""
        if self._probe is None and self.is_frozen():
            return
        assert self._probe is not None
        target, name, known = self._probe
        module = None if target.module_ref is None else target.module_ref()
        table = {} if module is None else parameter_table(module)
        parameter = table[name] if name in table else None  # noqa: SIM401
        if isinstance(parameter, Tensor) and identity(parameter) != known:
            self._probe = target, name, identity(parameter)
            for each in self._targets():
                self.hook_module(each)

    def unhook(self) -> None:
        """Removes every hook."""
        while self._handles:
            self._handles.pop().remove()

    def before_call(self, call: ForwardCall) -> AfterForward | None:
        """A hook for each site. If the model is frozen, the site's outputs mark the step."""
        return self.mark_outputs if self.is_frozen() else None

    def mark_outputs(self, call: ForwardCall, output: Any) -> None:
        """Makes a pass count as a step if it gives these outputs a gradient."""
        for _, tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(_MarkStep(self, None))
