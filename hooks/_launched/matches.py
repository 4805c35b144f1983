"""Tracks which options of `sidecar run` have matched a site or signal, as models appear."""

from collections.abc import Iterable, Iterator
from typing import Any

from sidecar.protocol.launch import RecordConfig
from sidecar.terms.signals import ALL, GROUPS

from .._sites.checks import could_give
from .._sites.select import exists, listing
from .._steering.rules import Rule
from .._steering.steering import Steering
from .._watching.watcher import Watcher


class OptionMatches:
    """The options that have not matched yet, and the names that they could have matched."""

    def __init__(self, config: RecordConfig, rules: Iterable[Rule]) -> None:
        self._unmatched = [
            *(("--sites", pattern) for pattern in config.sites or ()),
            *(("--time-dim", pattern) for pattern in config.time_dim),
            *(("--batch-dim", pattern) for pattern in config.batch_dim),
            *(("--signals", signal) for signal in config.signals if signal not in (ALL, *GROUPS)),
            *(("--clamp", repr(rule)) for rule in rules),
        ]
        self.sites: dict[str, None] = {}
        self._signals: dict[str, None] = {}

    def note(self, watchers: Iterable[Watcher], steerings: Iterable[Steering]) -> None:
        """Checks the options against these models, which may be gone when the process ends."""
        applied = (rule for each in steerings for rule, _ in each.ruleset.applied)
        matched = {("--clamp", repr(rule)) for rule in applied}
        for watcher in watchers:
            index, sites = watcher.index, watcher.sites()
            if index.has_modules and not index.roots():
                continue
            self.sites |= dict.fromkeys(listing(index))
            self._signals |= {name: None for site in sites for name in site.target.signals()}
            for option, pattern in self._unmatched:
                if option == "--signals":
                    found = could_give(index, tuple(watcher.site_names()), pattern)
                else:
                    found = option != "--clamp" and exists(index, pattern)
                if found:
                    matched.add((option, pattern))
        self._unmatched = [asked for asked in self._unmatched if asked not in matched]

    def missing(self) -> Iterator[dict[str, Any]]:
        """The detail of a `no_match` event for each option that matched nothing."""
        for option, pattern in self._unmatched:
            if option != "--signals":
                yield {"option": option, "pattern": pattern, "available": list(self.sites)}
            elif self._signals:  # with no site at all, the summary says just that
                yield {"option": option, "pattern": pattern, "available": list(self._signals)}
