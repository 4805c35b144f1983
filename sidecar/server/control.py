"""The sidecar's end of `sidecar control`. sidecar/protocol/control.py has the scheme."""

import contextlib
import math
from collections.abc import Iterable

import msgspec
from msgspec.structs import asdict, replace

from sidecar.protocol.control import ANSWER, REQUEST, Change, ControlAnswer, ControlRequest
from sidecar.protocol.notes import MAX_STEP, MAX_STRIDE
from sidecar.server.batch import BatchBuilder
from sidecar.server.streams import IncomingStream
from sidecar.store.open_folder import OpenFolder
from sidecar.terms.sizes import size_text
from sidecar.terms.terminal import say

# Seconds for a change to reach every rank. Thinning cannot wait long, and a late rank costs little.
_CONTROL_LEAD, _THINNING_LEAD = 2.0, 0.3
_CONFIRM_WAIT = 3.0
_SHORTEST_AGE = 0.25


class Controller:
    """Makes a change when the user or the size limit asks for one, and answers the user."""

    def __init__(self, builder: BatchBuilder, folder: OpenFolder) -> None:
        self._builder, self._folder = builder, folder
        self._has_polled = False
        self._unanswered: tuple[str, float] | None = None  # a request's name, and its deadline

    def poll(self, streams: Iterable[IncomingStream]) -> None:
        """Does what is due. Call it before a commit, which makes a change durable."""
        running = [stream for stream in streams if stream.is_open and stream.member]
        if not running:
            return
        # The usage is an estimate, and may fall a little. The limit rises only with a new sidecar.
        wanted, held = self._builder.limit.thinning, self._builder.changes[-1].thinning
        if wanted > held or (wanted < held and not self._has_polled):
            self._thin(running)
        self._has_polled = True
        with contextlib.suppress(OSError, msgspec.DecodeError):  # the command then gives up
            if self._unanswered is not None:
                self._answer(*self._unanswered, running)
            elif any(rate for stream in running for _, rate in stream.hello.progress.values()):
                self._take_request(running)

    def _thin(self, running: list[IncomingStream]) -> None:
        limit, before = self._builder.limit, self._builder.changes[-1]
        slowdown = min(max(1, before.slowdown * limit.thinning // before.thinning), MAX_STRIDE)
        change = replace(before, thinning=limit.thinning, slowdown=slowdown)
        self._announce(change, "max_size", running, _THINNING_LEAD)
        if limit.max_size is not None:
            every = change.applied_to(self._builder.config).every
            say(
                f"the run has used {size_text(sum(limit.usage))} of its --max-size of "
                f"{size_text(limit.max_size)}, so it now records one step in {every:,}, and the "
                f"loss of one in {limit.thinning:,}"
            )

    def _take_request(self, running: list[IncomingStream]) -> None:
        if (found := self._folder.take_own_file(REQUEST)) is None:
            return
        name, request = found[0], msgspec.json.decode(found[1], type=ControlRequest)
        if given := {key: value for key, value in asdict(request).items() if value is not None}:
            before = self._builder.changes[-1]
            slowdown = 1 if request.every else before.slowdown
            change = replace(before, asked=replace(before.asked, **given), slowdown=slowdown)
            self._announce(change, "control", running, _CONTROL_LEAD, request.trace_next)
        self._unanswered = name, self._builder.now + (_CONFIRM_WAIT if given else 0)

    def _announce(
        self,
        change: Change,
        cause: str,
        running: list[IncomingStream],
        lead: float,
        traced: int | None = None,
    ) -> None:
        """Has a change begin at a step that no rank will reach for `lead` seconds."""
        builder, attempt = self._builder, self._builder.registry.latest_attempt
        before = builder.changes_for(attempt)[-1]
        first, traces = dict(before.first_steps), before.traces
        for stream in running:
            stream.reply_due = True
            if stream.member and stream.member.attempt == attempt:
                age = builder.now - stream.hello_at
                for model, (step, rate) in stream.hello.progress.items():
                    # Its rows may show that the rank has sped up since its Hello.
                    since = max(stream.member.highest(model) - step, rate * age)
                    rate = max(rate, since / max(age, _SHORTEST_AGE))
                    step += math.ceil(since + rate * lead) + 2
                    first[model] = min(max(step, first.get(model, 0)), MAX_STEP)
        if traced:
            traces = {
                model: (step, min(step + traced - 1, MAX_STEP)) for model, step in first.items()
            }
        change = replace(change, serial=change.serial + 1, first_steps=first, traces=traces)
        builder.change(change, cause)

    def _answer(self, name: str, deadline: float, running: list[IncomingStream]) -> None:
        """Answers once every rank has confirmed the newest change, or has had the time to."""
        builder, change = self._builder, self._builder.changes[-1]
        unconfirmed = [stream for stream in running if stream.hello.change != change.serial]
        if unconfirmed and builder.now < deadline:
            return
        late = [*unconfirmed, *(stream for stream in running if stream.hello.was_late)]
        ranks = sorted({stream.member.rank for stream in late if stream.member})
        settings = change.applied_to(builder.config)
        answer = ControlAnswer(settings, builder.limit.max_size, change.first_steps, ranks)
        self._unanswered = None
        self._folder.replace(f"journal/{ANSWER}{name}", msgspec.json.encode(answer))
