"""Notes the modules whose output depends on later inputs."""

from collections.abc import Iterator

from sidecar.readers._data.events import Event
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.reported import read_reported
from sidecar.readers._diagnosis.wording import MAX_LISTED, rounded
from sidecar.terms.events import EventKind
from sidecar.terms.words import counted

_FIX = (
    "If it should be causal, look for a convolution that is padded on both sides, an FFT that is "
    "not padded to twice the length, a normalisation over time, or a missing mask."
)


def check(analysis: Analysis) -> Iterator[Finding]:
    first: dict[tuple[str, str], Event] = {}
    for event in read_reported(analysis.source, analysis.where, EventKind.READS_FUTURE):
        if all(isinstance(event.detail.get(key), int | float) for key in ("share", "ahead")):
            first.setdefault((str(event.detail["model"]), str(event.detail.get("site"))), event)
    for (model, site), event in list(first.items())[:MAX_LISTED]:
        evidence = {key: event.detail.get(key) for key in ("share", "ahead", "time_dim")}
        text = (
            f"{analysis.naming.site(model, site)} reads the future: its output depends on inputs "
            f"up to {counted(event.detail['ahead'], 'timestep')} later, with "
            f"{rounded(100 * event.detail['share'])}% of its strongest influence."
        )
        yield Finding("note", text, "reads_future", _FIX, model, site, event.step, evidence)
    if rest := [site for _, site in list(first)[MAX_LISTED:]]:
        text = f"The same holds for {counted(len(rest), 'more module')}."
        yield Finding("note", text, "reads_future", evidence={"sites": rest})
