"""What a process tells the summary of `sidecar run`, so that it can say why a run is empty."""

ATTACHED = "attached"
"""The process has imported torch."""
UNRECORDED = "unrecorded"
"""The process trains without being recorded, for a `reason`."""
IDLE_SITES = "idle_sites"
"""The process has `sites` in models that never took a step."""
