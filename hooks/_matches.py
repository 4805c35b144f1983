"""Which options of `sidecar run` have matched something. That is known only as models appear."""

from collections.abc import Iterable, Iterator
from typing import Any

from sidecar.protocol.launch import Choice
from sidecar.terms.signals import GROUPS

from . import _sites
from ._recording.recorder import Recorder
from ._steering.rules import Rule
from ._steering.steer import Steering


class Matches:
    def __init__(self, choice: Choice, rules: Iterable[Rule]) -> None:
        self._unmatched = [
            *(("--sites", pattern) for pattern in choice.sites or ()),
            *(("--time-dim", pattern) for pattern in choice.time_dim),
            *(("--batch-dim", pattern) for pattern in choice.batch_dim),
            *(("--signals", signal) for signal in choice.signals if signal not in ("all", *GROUPS)),
            *(("--clamp", repr(rule)) for rule in rules),
        ]
        self.sites: dict[str, None] = {}
        self._signals: dict[str, None] = {}

    def note(self, recorders: Iterable[Recorder], steerings: Iterable[Steering]) -> None:
        """Models may be gone by the time the process ends, so this is done along the way too."""
        matched = {("--clamp", repr(rule)) for each in steerings for rule, _ in each.applied}
        for recorder in recorders:
            if recorder.has_modules and not recorder.roots():
                continue
            sites = recorder.sites()
            self.sites |= dict.fromkeys(_sites.listing(recorder))
            self._signals |= {name: None for s in sites for name in _sites.signals_of(s.track)}
            for option, pattern in self._unmatched:
                if option == "--signals":
                    found = _sites.could_give(recorder, tuple(s.name for s in sites), pattern)
                else:
                    found = option != "--clamp" and _sites.exists(recorder, pattern)
                if found:
                    matched.add((option, pattern))
        self._unmatched = [asked for asked in self._unmatched if asked not in matched]

    def missing(self) -> Iterator[dict[str, Any]]:
        """With no site at all, the summary says that, and not that each signal is missing."""
        for option, pattern in self._unmatched:
            if option != "--signals" or self._signals:
                names = self._signals if option == "--signals" else self.sites
                yield {"option": option, "pattern": pattern, "available": list(names)}
