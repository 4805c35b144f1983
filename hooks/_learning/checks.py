"""Schedules and runs the learning checks of a model. Each check emits one `learning` event."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from sidecar.terms.guards import own_errors
from sidecar.terms.learning import LearningCheck, Loss

from .._base.private_distributed import is_distributed
from .._graph.backward import BackwardPass
from .._graph.forward_hooks import BeforeForward
from .._graph.targets import Target
from .._intercept.process import TRACER
from .._recording.copy_queue import CopyQueue
from .._recording.recorder import Recorder
from .._recording.schedule import StepCounter, StepNumber
from .._replay.scan import plain_maths
from .baseline import Array, TargetPool
from .first_inputs import FirstInputs
from .grad_changes import ClearingWatch, ClippingWatch
from .loss_check import LossCheck
from .parameters import ParameterHistory, Snapshot, Weight, shorten, trainable

NEVER = 2**63
# Steps between checks: a sixth of the steps so far, within these limits.
_SHORTEST_GAP, _LONGEST_GAP = 10, 10_000
_MOST_TRIES = 12  # put a check off after this many passes that do not reach the model
# Passes to watch after a check, to see the optimizers step.
_MOST_FOLLOWED, _MOST_FOLLOWED_AT_FIRST = 17, 64


class LearningChecks:
    """The checks of one model. Its methods are to be called only from the step `next_step` on."""

    def __init__(
        self,
        recorder: Recorder[Any],
        counter: StepCounter,
        copy_queue: CopyQueue,
        emit: Callable[[dict[str, Any], int], None],
        is_on: bool,
    ) -> None:
        self._recorder, self._counter = recorder, counter
        self._copy_queue, self._emit = copy_queue, emit
        self.thinning = 1
        """The longest gap between checks is this many times the usual one."""
        self._first_step = counter.now.step
        self.next_step = self._due = self._first_step if is_on else NEVER
        self._tries = self._passes_to_follow = 0
        self._loss: LossCheck | None = None
        self._inputs = FirstInputs(recorder.index) if is_on else None
        self._targets, self._history = TargetPool(), ParameterHistory()
        self._clearing, self._clipping = ClearingWatch(copy_queue), ClippingWatch()
        self._optimizer: str | None = None
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        """The optimizers that have stepped since the last pass."""

    def hooks(self, target: Target) -> tuple[BeforeForward, ...]:
        """Returns the forward hooks for a target's calls. There are none after the first check."""
        return () if self._inputs is None else self._inputs.hooks(target)

    def before_pass(self, backward: BackwardPass) -> None:
        """Called before the engine starts on any pass."""
        if not (backward.creates_graph or backward.capturing):
            self._guarded(self._before_pass, backward)

    def after_pass(self, backward: BackwardPass, is_step: bool) -> None:
        """Called before the step is counted."""
        if not (backward.creates_graph or backward.capturing or backward.raised):
            self._guarded(self._after_pass, backward, is_step)
        self._loss = None

    def on_optimizer_step(self, optimizer: Any) -> None:
        """Called after any optimizer's step."""
        self._stepped.add(optimizer)
        self._guarded(self._clipping.on_optimizer_step)

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            plain_maths(work, *arguments)
        except own_errors() as error:
            self.next_step = self._due = NEVER
            self._inputs = None
            self._recorder.problems.fail(error)

    def _before_pass(self, backward: BackwardPass) -> None:
        if self._stepped or self._clearing.is_following:
            found = trainable(self._recorder.index)
            while self._stepped:
                self._note_step(self._stepped.pop(), found)
            self._clearing.before_pass(found, backward.is_complete)
        if self._counter.now.step >= self._due:
            self._loss = LossCheck(backward, self._recorder.scale_of(backward), self._inputs)
        else:
            self._passes_to_follow -= 1
            self._rest_if_done()

    def _after_pass(self, backward: BackwardPass, is_step: bool) -> None:
        self._clipping.after_pass()
        if self._loss is None:
            return
        self._tries += 1
        if not is_step and self._tries < _MOST_TRIES:
            return
        now, index = self._counter.now, self._recorder.index
        steps = now.step - self._first_step
        if is_step:
            found = trainable(index)
            self._clipping.follow(found.values())
            self._send(now, self._loss, Snapshot(found, backward.is_complete, steps))
        elif not steps and self._history.rates and any(t.last_called >= 0 for t in index.paths):
            # The model runs and is optimised, but no backward pass reaches it. Its output may be
            # detached.
            self._send(now, None, Snapshot(trainable(index), backward.is_complete, steps))
        if self._inputs is not None:
            self._inputs = None
            index.invalidate()
        gap = min(max(steps // 6, _SHORTEST_GAP), _LONGEST_GAP * self.thinning)
        self._due, self._tries = (now.step + gap) // _SHORTEST_GAP * _SHORTEST_GAP, 0
        # The first checks wait longest, as an update may take many passes.
        is_early = steps < 3 * _SHORTEST_GAP
        later = _MOST_FOLLOWED if self._history.rates else 0
        self._passes_to_follow = _MOST_FOLLOWED_AT_FIRST if is_early else later
        self._rest_if_done()

    def _rest_if_done(self) -> None:
        """Stops following the optimizers, so that the steps up to the next check cost nothing."""
        if self._passes_to_follow <= 0 or self._clearing.is_done:
            self._clearing.restart()
            self._clipping.follow(())
            self.next_step = self._due

    def _note_step(self, optimizer: Any, found: dict[Weight, Tensor]) -> None:
        names = {id(x): weight.name for weight, x in found.items()}
        rates = {
            names[id(parameter)]: _rate_of(group)
            for group in optimizer.param_groups
            for parameter in group["params"]
            if id(parameter) in names
        }
        if rates:
            self._history.rates |= rates
            self._optimizer = type(optimizer).__name__
            self._clearing.on_optimizer_step(optimizer, set(rates))

    def _send(self, now: StepNumber, loss: LossCheck | None, snapshot: Snapshot) -> None:
        if loss is not None and loss.failure is not None:
            raise loss.failure
        groups = {"parameters": snapshot.tensors, **(loss.tensors if loss else {})}
        arrays: dict[str, list[Array]] = {}
        for key, tensors in groups.items():
            self._copy_queue.read(tensors, partial(_put_arrays, arrays, key))
        self._copy_queue.read(
            [], lambda _: self._guarded(self._report, now, loss, snapshot, arrays)
        )

    def _report(
        self,
        now: StepNumber,
        loss: LossCheck | None,
        snapshot: Snapshot,
        arrays: dict[str, list[Array]],
    ) -> None:
        parameters = self._history.add(snapshot, arrays["parameters"], is_distributed())
        weights = snapshot.weights
        parameters.not_cleared = shorten(self._clearing.not_cleared(weights), weights)
        parameters.optimizer, parameters.is_rescaled = self._optimizer, self._clipping.is_seen
        parameters.has_ddp = bool(TRACER.ddp_passes)
        result = Loss() if loss is None else loss.result(arrays, self._targets)
        check = LearningCheck(now.update, result, parameters)
        # By way of JSON, in which a number that is not finite becomes null.
        self._emit(msgspec.json.decode(msgspec.json.encode(check)), now.step)


def _rate_of(group: dict[str, Any]) -> float:
    """A parameter group's learning rate. NaN if it has none, or if that is on a GPU."""
    rate = group.get("lr")
    is_known = isinstance(rate, int | float) or (isinstance(rate, Tensor) and rate.is_cpu)
    return float(group["lr"]) if is_known else np.nan


def _put_arrays(arrays: dict[str, list[Array]], key: str, values: list[Any]) -> None:
    """Stores values as numpy arrays. It copies, as `.numpy()` makes a tensor unresizable."""
    copies = (x.to(torch.float64, copy=True) if isinstance(x, Tensor) else x for x in values)
    arrays[key] = list(map(np.asarray, copies))
