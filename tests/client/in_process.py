"""A real sidecar in a thread of the test's process, which saves starting one for each `watch`."""

import threading

from sidecar.client.local import LocalSidecar
from sidecar.server import rings
from sidecar.server.start import serve_privately


def serve_in_threads(monkeypatch):
    def start(self, config):
        ready = threading.Event()

        def serve():
            try:
                serve_privately(self.path, config, ready.set, [], lambda: True)
            finally:
                ready.set()

        self._reaper = threading.Thread(target=serve, daemon=True)
        self._reaper.start()
        ready.wait()

    monkeypatch.setenv("GRAD_SIDECAR_RING_MB", "16")  # making a larger ring takes a while
    monkeypatch.setattr(LocalSidecar, "_start", start)
    # A process cannot see its own lockf locks, and drops them when it closes the file anywhere.
    monkeypatch.setattr(rings.RingReader, "has_owner", lambda self: True)
    monkeypatch.setattr(rings, "names", list)
