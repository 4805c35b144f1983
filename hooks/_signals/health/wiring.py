"""Measures that show mistakes in how a site is wired into its model."""

from ..collector import Collector, SitePass


class WiringMeasures(Collector):
    """Looks at where gradients enter a site."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return False
