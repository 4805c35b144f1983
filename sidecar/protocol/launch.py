"""What `sidecar run` tells its ranks: one JSON value in their environment."""

from typing import Any, Literal

import msgspec

from sidecar.terms.signals import Group

VARIABLE = "GRAD_SIDECAR_LAUNCH"


class Destination(msgspec.Struct, frozen=True, kw_only=True):
    """Where a rank sends its records."""

    out: str | None = None
    connect: str | None = None
    key: str | None = None
    """The path of a key file, never the key."""
    job: str | None = None
    resume: bool = False
    on_full: Literal["drop", "block"] = "drop"


class RecordConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What a rank records."""

    sites: tuple[str, ...] | None = None
    signals: tuple[str, ...] = (Group.STATE.value,)
    time_dim: dict[str, int] = {}
    batch_dim: dict[str, int] = {}
    every: int = 10
    tensors: bool = False
    start_step: int = 0
    max_size: int | None = None
    """The bytes that the run's folder may take."""
    incidents: Literal["off", "locate", "save"] = "locate"
    trace: tuple[int, int] | None = None
    """The first and the last step whose operations are checked."""
    health: bool = True
    loops: bool = True
    loss_scale: float | None = None
    """A fixed factor by which the script scales its loss. None asks the GradScaler, if any."""


class Clamp(msgspec.Struct, frozen=True):
    """One `--clamp SITES:SIGNALS=BOUND`."""

    sites: tuple[str, ...]
    signals: tuple[str, ...]
    low: float
    high: float

    def __str__(self) -> str:
        bound = f"{self.high:g}" if self.low == -self.high else f"{self.low:g},{self.high:g}"
        return f"{','.join(self.sites)}:{','.join(self.signals)}={bound}"


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """The options of one `sidecar run`."""

    destination: Destination
    config: RecordConfig
    clamps: tuple[Clamp, ...] = ()


REPORTS = "GRAD_SIDECAR_REPORTS"
"""Names a file to which ranks append, as JSON lines, what the launcher's summary needs."""

LINK_OPENED, LINK_CLOSED = "opened", "closed"


class Report(msgspec.Struct, frozen=True):
    """One line of the reports file."""

    process: str
    kind: str
    """`LINK_OPENED`, `LINK_CLOSED`, or the kind of an event."""
    detail: dict[str, Any]


class SidecarConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What a run's own sidecar reads from its standard input when it starts."""

    run_id: str | None = None
    """Carry on with this run, as after a crash. None begins a run, or resumes one."""
    resume: bool = False
    manifest: dict[str, Any] = {}
    """Fields for run.json."""
