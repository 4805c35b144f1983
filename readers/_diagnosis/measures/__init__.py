"""Numbers computed from a run's rows. docs/diagnosis.md states the thresholds.

`sweep` reads every row once, for faults. `trace` then fits a spread of steps, for trends.
The fields of `Site`, `Nonfinite` and the other results are keys of `sidecar inspect --json`.
"""
