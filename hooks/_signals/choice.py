"""Which signals the user asked for."""

from sidecar.terms.signals import ALL, Group, groups_of, matches

from .._graph.targets import Builtin
from .._sites.site import Site


class SignalChoice:
    """Matches signals against the patterns of a `signals` argument."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.patterns = patterns
        self.groups = frozenset(group for pattern in patterns for group in groups_of(pattern))
        self._by_name = [pattern for pattern in patterns if pattern not in (ALL, "*")]
        self.names_influence = any(Group.INFLUENCE in groups_of(each) for each in self._by_name)
        self._wanted: dict[tuple[str, bool], bool] = {}

    def wants(self, site: Site, signal: str) -> bool:
        """Whether a signal of a site is to be recorded."""
        # Backward runs twice through a module that is not built in, so "all" leaves that out.
        needs_name = signal.startswith("reach.") and not isinstance(site.target, Builtin)
        if (signal, needs_name) not in self._wanted:
            patterns = self._by_name if needs_name else self.patterns
            self._wanted[signal, needs_name] = any(matches(each, signal) for each in patterns)
        return self._wanted[signal, needs_name]

    def names_reach(self, site: Site) -> bool:
        """Whether the user asked for this site's `reach` by name, and not through "all"."""
        signals = [name for name in site.target.signals() if name.startswith("reach.")]
        if not isinstance(site.target, Builtin):
            signals += [f"reach.{name}" for name in site.names.all("output")]
        return any(matches(pattern, signal) for pattern in self._by_name for signal in signals)
