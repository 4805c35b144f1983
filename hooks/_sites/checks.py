"""Checks site and signal names when a handle opens, and raises for those that can never match."""

from collections.abc import Iterable

from sidecar.terms.errors import UsageError
from sidecar.terms.signals import GROUPS, VALUE, Group, groups_of, is_loop_state, matches

from .._graph.targets import OUTPUT_SIGNALS, Builtin, Target
from .index import SiteIndex
from .select import (
    Patterns,
    callable_targets,
    candidates,
    exists,
    listing,
    may_choose_loop,
    shortlist,
)
from .tap_names import may_be_tapped


def check_sites(index: SiteIndex, option: str, patterns: Iterable[str]) -> None:
    """Raises UsageError for a pattern that chooses nothing, and cannot name a tap or a loop."""
    for pattern in patterns:
        is_known = exists(index, pattern) or may_choose_loop(index, [pattern])
        if not is_known and not may_be_tapped(index, pattern):
            raise UsageError(
                f"{option}: no site matches {pattern!r}. This model has: "
                f"{shortlist(listing(index))}"
            )


def check_dims(index: SiteIndex) -> None:
    """Checks the sites that `time_dim` and `batch_dim` name."""
    options = index.options
    for option, dims in (("time_dim", options.time_dim), ("batch_dim", options.batch_dim)):
        check_sites(index, option, [site for site in dims if site != "*"])


def check_signals(index: SiteIndex, sites: Patterns, signals: tuple[str, ...]) -> None:
    """Raises UsageError for a signal that no site has. A group may be empty if others are not."""
    wrong = [signal for signal in signals if not could_give(index, sites, signal)]
    if len(wrong) < len(signals):
        wrong = [signal for signal in wrong if signal not in GROUPS]
    if not wrong:
        return
    chosen = _chosen(index, sites)
    chosen = [target for target in chosen if isinstance(target, Builtin)] or chosen
    names = [name for target in (*chosen, *index.tensors.values()) for name in target.signals()]
    raise UsageError(f"no site here has the signal {wrong[0]!r}. They have: {shortlist(names)}")


def could_give(index: SiteIndex, sites: Patterns, signal: str) -> bool:
    """Whether any chosen site could have a signal. Custom outputs are unknown before a call."""
    if signal in ("all", "params", "param") and index.tensors:
        return True
    if groups_of(signal) == {Group.INFLUENCE}:
        return any(target.module is not None for target in _chosen(index, sites))
    if is_loop_state(signal):
        return may_choose_loop(index, sites)
    side = signal.removeprefix("reach.").removeprefix(VALUE).partition(".")[0]
    is_numbered = side in ("input", "output") and bool(groups_of(signal))
    for target in _chosen(index, sites):
        if is_numbered and target.has_numbered_signals():
            return True
        if any(matches(signal, name) for name in target.signals()):
            return True
    tap_may_appear = sites is None or not all(exists(index, pattern) for pattern in sites)
    return tap_may_appear and any(matches(signal, name) for name in OUTPUT_SIGNALS)


def _chosen(index: SiteIndex, sites: Patterns) -> list[Target]:
    return [target for target in callable_targets(index) if candidates(index, target, sites)]
