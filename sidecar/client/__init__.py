"""A rank's end of the way to the sidecar. Nothing here imports torch."""

from sidecar.client.link import Link, Slot
from sidecar.client.opening import open_link

__all__ = ["Link", "Slot", "open_link"]
