"""What the listeners ask the tracer to keep of one target's calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from .forward_hooks import BeforeForward
from .names import SignalNames


@dataclass(frozen=True, slots=True)
class CaptureSpec:
    """What one listener asks for, or all listeners together. The default asks for nothing."""

    records: bool = False
    """Link the calls into sequences, and keep their gradients."""
    groups: frozenset[str] = frozenset()
    """The groups of signals that may be recorded."""
    statistics: bool = False
    """Keep the forward values too, to count those that are not finite."""
    copies: bool = False
    """Copy every tensor that is kept, as the user will hold it after the pass."""
    is_standby: bool = False
    """The step is not recorded unless it turns out to be an incident, so keeping must be cheap."""
    may_summarise: bool = False
    """Only statistics of the states are needed, so a large sequence need not be held whole."""
    named: bool = False
    """The user named the target, so it is a site even if its calls form no sequence."""
    timed: bool = False
    """One call covers many timesteps, as the user gave a `time_dim`."""
    is_root: bool = False
    """The target is a whole model, so it is never taken for a part of the module that calls it."""
    restarts_without_grad: bool = False
    """A call under `no_grad` begins a new call order, as when a fixed point is solved for again."""
    names: tuple[SignalNames, ...] = ()
    """Each of these is told the paths of every call's tensors."""
    hooks: tuple[BeforeForward, ...] = ()
    """Hooks to run before each call, whether or not it is traced."""
    inner_hooks: tuple[BeforeForward, ...] = ()
    """Hooks for traced calls that build a graph. They run closest to `forward`, on both sides."""

    @classmethod
    def merged(cls, specs: Iterable["CaptureSpec"]) -> "CaptureSpec":
        """The spec that satisfies all of these. `Plan` merges their hooks."""
        specs = list(specs)
        recorded = [each for each in specs if each.records]
        return cls(
            records=any(each.records for each in specs),
            groups=frozenset().union(*(each.groups for each in specs)),
            statistics=any(each.statistics for each in specs),
            copies=any(each.copies for each in specs),
            is_standby=bool(recorded) and all(each.is_standby for each in recorded),
            may_summarise=all(each.may_summarise for each in recorded if each.groups),
            named=any(each.named for each in specs),
            timed=any(each.timed for each in specs),
            is_root=any(each.is_root for each in specs),
            restarts_without_grad=any(each.restarts_without_grad for each in specs),
            names=tuple(names for each in specs for names in each.names),
        )
