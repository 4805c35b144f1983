"""Opens a link to a sidecar. A wrong argument raises here, and nothing raises later."""

from pathlib import Path

from sidecar.client.link import Link
from sidecar.client.local import LocalSidecar
from sidecar.client.reporting import clean
from sidecar.protocol import descriptors, settings
from sidecar.protocol.address import parse_endpoint
from sidecar.protocol.launch import Destination, RecordConfig
from sidecar.protocol.notes import MAX_NAME
from sidecar.terms.errors import UsageError


def open_link(destination: Destination, config: RecordConfig) -> Link:
    """Connects to a sidecar, which is started first if the destination is a folder.

    Raises UsageError or OSError, naming the cause and the fix. Nothing raises afterwards.
    """
    if (destination.out is None) == (destination.connect is None):
        raise UsageError(
            "give either out= (a folder, for which a sidecar is started) or connect= (the address "
            "of `sidecar serve`), and not both"
        )
    if destination.on_full not in ("drop", "block"):
        raise UsageError(f"on_full must be 'drop' or 'block', not {destination.on_full!r}")
    check_job_name(destination.job)
    settings.check_all()
    descriptors.check_free(descriptors.FOR_LINK)
    if destination.connect is not None:
        if destination.resume:
            raise UsageError("resume goes with out=. With connect=, name the run's job to go on")
        return Link(parse_endpoint(destination.connect, destination.key), destination, config)
    if destination.key is not None:
        raise UsageError("a key goes with connect=. The sidecar of out= is private, and needs none")
    if not destination.out:
        raise UsageError("out is empty. Give the folder for the run, such as 'runs/a'")
    local = LocalSidecar(Path(destination.out), destination)
    return Link(local.endpoint, destination, config, local)


def check_job_name(job: object) -> None:
    """Raises UsageError unless the name is None, or text that the protocol can carry."""
    if job is not None and (not isinstance(job, str) or not job or clean(job, MAX_NAME) != job):
        raise UsageError(f"a job's name must be text of 1 to {MAX_NAME} bytes")
