"""Load, diagnose and plot a stored run.

Each package imports only those below it:

    _run         `Run` and `open_run`: the public methods
    _export      a run in another tool's format (beside _rendering: neither imports the other)
    _rendering   figures, the HTML report and the terminal's summary
    _diagnosis   measures of a run, and the checks that turn them into findings
    _data        choosing and reading rows
"""

from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.readers._run.comparison import Comparison, compare
from sidecar.readers._run.run import Batch, Run, open_run

__all__ = ["Batch", "Comparison", "Diagnosis", "Run", "compare", "open_run"]
