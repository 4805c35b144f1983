"""The sidecar's client, which runs inside each rank. Nothing here imports torch.

`open_link` gives a `Link`, which appends notes to an `OutgoingStream`. The `RingWriter` puts
them in shared memory, or the `Backlog` keeps them while that is full. The `SenderThread` talks
to the sidecar.
"""

from sidecar.client.link import Link, open_link
from sidecar.client.stream import Slot

__all__ = ["Link", "Slot", "open_link"]
