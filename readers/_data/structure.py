"""The structure of each site of a run, from its `sites` events."""

import json
import re
from collections.abc import Iterable

from sidecar.terms.sites import SiteKind, SiteStructure

WHOLE_MODEL = ("model", "(model)")
"""What ranks call the model itself. The second is for one that has a submodule `model`."""


class Structures:
    """Looks up where a site is in its model."""

    def __init__(self, details: Iterable[str]) -> None:
        """`details` are the JSON details of the run's `sites` events."""
        self._by_site: dict[str, dict[str, SiteStructure]] = {}
        for detail in map(json.loads, details):
            if isinstance(sent := detail.get("structure"), dict):
                for site, fields in sent.items():
                    structure = SiteStructure(**fields | {"kind": SiteKind(fields["kind"])})
                    self._by_site.setdefault(site, {})[detail["model"]] = structure

    def of(self, model: str, site: str) -> SiteStructure:
        """The structure of one model's site."""
        return self._by_site.get(site, {}).get(model) or _from_name(site)

    def paths_of(self, site: str) -> set[str]:
        """A site's name without its layer, in each model that has the site."""
        known = self._by_site.get(site, {}).values()
        return {structure.path for structure in known or [_from_name(site)]}


def _from_name(site: str) -> SiteStructure:
    """Guesses a structure from a name. Nothing else may parse a site's name.

    Formats 1 and 2 stored only names. Their version cannot be tested for, since resuming or
    recovering such a run makes it format 3. A newer run needs this only if a `sites` event was left
    out, for lack of room.
    """
    if layer := re.fullmatch(r"(.*)\.l(\d+)(_reverse)?", site, re.S):
        path = layer[1]
        return SiteStructure(SiteKind.FUSED, path, _module(path), int(layer[2]), bool(layer[3]))
    if loop := re.fullmatch(r"(.*)\.loop\d+", site, re.S):
        return SiteStructure(SiteKind.LOOP, site, _module(loop[1]))
    return SiteStructure(SiteKind.MODULE, site, _module(site))


def _module(path: str) -> str:
    return "" if path in WHOLE_MODEL else path
