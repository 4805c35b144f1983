"""The collectors that a health check runs."""

from .._signals.collector import Collector
from .followers import FollowedHealth
from .sites import SiteHealth
from .wiring import WiringMeasures
from .wiring_bypass import BypassMeasure

# SiteHealth gives `reach` only where FollowedHealth has not, so it comes second.
HEALTH_COLLECTORS: tuple[type[Collector], ...] = (
    FollowedHealth,
    SiteHealth,
    WiringMeasures,
    BypassMeasure,
)
