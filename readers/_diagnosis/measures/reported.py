"""Every event of one kind, for the checks that need more than the first few."""

import json
from collections.abc import Iterator

from sidecar.readers._data.events import Event, about_models
from sidecar.readers._data.select import Patterns, Where
from sidecar.readers._data.source import Source


def read_reported(source: Source, where: Where, kind: str) -> Iterator[Event]:
    """The events of a kind that name one of the chosen models, in stored order."""
    chosen: Where = {"kind": Patterns("kind", (kind,), exact=True)}
    if "attempt" in where:
        chosen["attempt"] = where["attempt"]
    for batch in source.scan("events", chosen):
        for fields in about_models(batch, where).to_pylist():
            try:
                detail = json.loads(fields["detail"])
            except (TypeError, ValueError):
                continue
            if isinstance(detail, dict) and "model" in detail:
                yield Event(**{**fields, "detail": detail})
