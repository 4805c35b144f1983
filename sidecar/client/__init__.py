"""The sidecar's client, which runs inside each rank. Nothing here imports torch.

`open_link` gives a `Link`, which appends notes to an `OutgoingStream`. They lie in the `Outbox`
(the ring), or in the `Backlog` while that is full. The `Pump` thread talks to the sidecar.
"""

from sidecar.client.link import Link, Slot
from sidecar.client.opening import open_link

__all__ = ["Link", "Slot", "open_link"]
