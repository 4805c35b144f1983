"""What all listeners together want from a target. It is worked out once, and not at each call."""

from dataclasses import dataclass

from .._graph.forward_hooks import BeforeForward
from .._graph.needs import Needs
from .._graph.protocols import Listener, Rewriter, guarded
from .._graph.targets import Target

Hooks = tuple[tuple[Listener, BeforeForward], ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """The merged needs of a target's listeners, and who records or steers it."""

    needs: Needs
    recorders: tuple[Listener, ...]
    steerers: tuple[Listener, ...]
    rewriter: Rewriter | None
    is_active: bool
    """Calls are to be traced."""
    is_for_states: bool = True
    """No other group of signals is needed."""
    hooks: Hooks = ()
    inner_hooks: Hooks = ()

    @classmethod
    def of(cls, target: Target, listeners: list[Listener]) -> "Plan":
        """Asks each listener."""
        specs, recorders, steerers = [], [], []
        hooks: Hooks = ()
        inner: Hooks = ()
        joined: Rewriter | None = None
        for listener in listeners:
            needs = guarded(listener, listener.needs, target) or Needs()
            specs.append(needs)
            hooks += tuple((listener, hook) for hook in needs.hooks)
            inner += tuple((listener, hook) for hook in needs.inner_hooks if not needs.is_standby)
            if needs.records:
                recorders.append(listener)
            if (rewriter := guarded(listener, listener.rewriter, target)) is not None:
                steerers.append(listener)
                joined = rewriter if joined is None else joined.join(rewriter)
        is_active = bool(recorders or steerers)
        merged = Needs.merged(specs)
        is_for_states = merged.groups <= {"state"}
        return cls(
            merged,
            tuple(recorders),
            tuple(steerers),
            joined,
            is_active,
            is_for_states,
            hooks,
            inner,
        )

    def without_recording(self) -> "Plan":
        """The same rules, with nothing kept."""
        needs = Needs(named=self.needs.named, timed=self.needs.timed, names=self.needs.names)
        return Plan(needs, (), self.steerers, self.rewriter, bool(self.steerers))

    def fail(self, error: Exception) -> None:
        """Reports a failure of work that rules need too. It raises if there are any."""
        for listener in (*self.recorders, *self.steerers):
            listener.on_error(error)

    def fail_recording(self, error: Exception) -> None:
        """Reports a failure of work that only recording needs. Training goes on."""
        for listener in self.recorders:
            listener.on_error(error)


IDLE = Plan(Needs(), (), (), None, is_active=False)
