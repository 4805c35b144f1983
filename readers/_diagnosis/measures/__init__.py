"""Numbers computed from a run's rows. docs/diagnosis.md states the thresholds.

The fields of `Site`, `Nonfinite` and the other results are keys of `sidecar inspect --json`.
"""
