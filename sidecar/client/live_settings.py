"""A rank's end of `sidecar control` and `--max-size`: the settings for each step."""

import time

from sidecar.protocol.control import Change, LiveSettings, index_at
from sidecar.protocol.launch import RecordConfig
from sidecar.protocol.messages import HEARTBEAT
from sidecar.protocol.notes import MAX_MODELS


class SettingsByStep:
    """Gives the training thread each step's settings. The sender thread brings the changes."""

    def __init__(self, config: RecordConfig) -> None:
        self.serial = 0
        """The serial of the newest change."""
        self.was_late = False
        """The newest change came after its first step had begun."""
        self.traces: dict[str, tuple[int, int]] = {}
        """The steps to trace, by model. Unlike the settings, they must be known ahead."""
        self._config = config
        self._known = [Change()], [Change().applied_to(config)]  # one value, so that it is atomic
        self._steps: dict[str, int] = {}
        self._timed: dict[str, tuple[int, float, float]] = {}  # a step, its time, steps a second

    @property
    def thinning(self) -> int:
        """How many times less often the size limit makes the run record."""
        return self._known[1][-1].thinning

    def at(self, model: str, step: int) -> LiveSettings:
        """The settings of a model's next step. It is the same object until a change arrives."""
        self._steps[model] = step
        changes, settings = self._known
        return settings[index_at(changes, model, step) if len(changes) > 1 else 0]

    def receive(self, changes: list[Change]) -> None:
        """Takes the sidecar's latest changes, oldest first."""
        self._known = changes, [change.applied_to(self._config) for change in changes]
        self.traces = changes[-1].traces
        self.serial, first = changes[-1].serial, changes[-1].first_steps
        self.was_late = any(self._steps.get(model, -1) >= step for model, step in first.items())

    def progress(self) -> dict[str, tuple[int, float]]:
        """Each model's step, and its steps a second, from which the sidecar tells where it will be.

        The rate stays as it was while a model waits, as for a validation, and falls slowly.
        """
        now, found = time.monotonic(), {}
        for model, step in list(self._steps.items())[:MAX_MODELS]:
            before, then, rate = self._timed.setdefault(model, (step, now, 0.0))
            if step > before and now - then > (HEARTBEAT / 2 if rate else 0.05):
                rate = max((step - before) / (now - then), 0.8 * rate)
                self._timed[model] = step, now, rate
            found[model] = step, rate
        return found
