"""A target's `Plan`: what all its listeners ask for. It is cached between calls."""

from dataclasses import dataclass

from .._graph.forward_hooks import BeforeForward
from .._graph.protocols import Listener, Rewriter, guarded
from .._graph.spec import CaptureSpec
from .._graph.targets import Target

Hooks = tuple[tuple[Listener, BeforeForward], ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """The merged `CaptureSpec` of a target's listeners, and which of them record or steer it."""

    spec: CaptureSpec
    recorders: tuple[Listener, ...]
    steerers: tuple[Listener, ...]
    rewriter: Rewriter | None
    is_active: bool
    """Whether calls are traced: some listener records or steers them."""
    hooks: Hooks = ()
    inner_hooks: Hooks = ()

    @classmethod
    def of(cls, target: Target, listeners: list[Listener]) -> "Plan":
        """Asks each listener for its spec and its rules, and merges the answers."""
        specs, recorders, steerers = [], [], []
        hooks: Hooks = ()
        inner: Hooks = ()
        joined: Rewriter | None = None
        for listener in listeners:
            spec = guarded(listener, listener.spec, target) or CaptureSpec()
            specs.append(spec)
            hooks += tuple((listener, hook) for hook in spec.hooks)
            inner += tuple((listener, hook) for hook in spec.inner_hooks if not spec.is_standby)
            if spec.records:
                recorders.append(listener)
            if (rewriter := guarded(listener, listener.rewriter, target)) is not None:
                steerers.append(listener)
                joined = rewriter if joined is None else joined.join(rewriter)
        merged, is_active = CaptureSpec.merged(specs), bool(recorders or steerers)
        return cls(merged, tuple(recorders), tuple(steerers), joined, is_active, hooks, inner)

    def without_recording(self) -> "Plan":
        """A plan with the same rules that records nothing."""
        spec = CaptureSpec(named=self.spec.named, timed=self.spec.timed, names=self.spec.names)
        return Plan(spec, (), self.steerers, self.rewriter, bool(self.steerers))

    def fail(self, error: Exception) -> None:
        """Reports a failure to all listeners. It raises if any of them has rules."""
        for listener in (*self.recorders, *self.steerers):
            listener.on_error(error)

    def fail_recording(self, error: Exception) -> None:
        """Reports a failure of work that only recording needs. Training goes on."""
        for listener in self.recorders:
            listener.on_error(error)


IDLE = Plan(CaptureSpec(), (), (), None, is_active=False)
