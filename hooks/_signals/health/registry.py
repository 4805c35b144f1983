"""The collectors that a health check runs."""

from ..collector import Collector
from .wiring import WiringMeasures

HEALTH_COLLECTORS: tuple[type[Collector], ...] = (WiringMeasures,)
