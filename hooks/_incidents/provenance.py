"""The way back from one model's steps to their dataset rows, and from a NaN to its operation."""

from functools import cached_property
from typing import Any

from sidecar.protocol.record import BATCH
from sidecar.terms.guards import own_errors

from .._recording.payload import Payload
from .._recording.recorder import Recorder
from .._recording.schedule import StepCounter
from .boundary import BoundaryCall
from .dataset_rows import DatasetRows, may_reorder, script_may_reorder
from .snapshot import modules_of
from .trace import StepTrace


class Provenance:
    """A failure here costs only the rows."""

    def __init__(self, recorder: Recorder[Any], counter: StepCounter) -> None:
        self._recorder = recorder
        self.trace = StepTrace(lambda: counter.now.step, recorder.problems.fail)

    @cached_property
    def _keeps_order(self) -> bool:
        return not may_reorder(module for _, module in modules_of(self._recorder.index))

    def rows(self, calls: list[BoundaryCall]) -> DatasetRows:
        """Of the step that made these outermost calls."""
        try:
            # Between the calls of two modules, it is the script's own code that runs.
            if len({call.path for call in calls}) > 1 and script_may_reorder():
                return DatasetRows(calls, bool)
            return DatasetRows(calls, lambda: self._keeps_order)
        except own_errors() as error:
            self._recorder.problems.fail(error)
            return DatasetRows([], bool)

    def with_rows(self, record: Payload, calls: list[BoundaryCall]) -> Payload:
        """A step's record, with the rows of the `batches` table if they are known."""
        table = self.rows(calls).table(record.samples) if calls and calls[0].batches else None
        return record if table is None else record.with_block(BATCH, table)
