"""The notes in which a rank describes itself and its events, cut to the protocol's limits."""

import platform
import sys
import time
from typing import Any

import msgspec

from sidecar.client import identity
from sidecar.client.reporting import clean, to_json
from sidecar.protocol.launch import Destination, RecordConfig
from sidecar.protocol.notes import MAX_DETAIL, MAX_NAME, EventNote, Identity
from sidecar.terms.masking import mask_command


def identity_note(destination: Destination, config: RecordConfig) -> Identity:
    """The note with which this process begins a stream."""
    rank, world_size = identity.rank_and_world_size() or (0, 1)
    about = {
        "command": [clean(word, MAX_DETAIL) for word in mask_command(sys.orig_argv)],
        "settings": {**msgspec.structs.asdict(config), "on_full": destination.on_full},
        "versions": {"torch": getattr(sys.modules.get("torch"), "__version__", None)},
    }
    return Identity(
        job=clean(destination.job or identity.default_job(), MAX_NAME),
        rank=rank,
        world_size=world_size,
        host=clean(platform.node(), MAX_NAME),
        process=clean(identity.process_name(), MAX_NAME),
        generation=clean(identity.generation(), MAX_NAME),
        about=fit_detail(about),
    )


def event_note(kind: str, detail: dict[str, Any], step: int | None) -> EventNote:
    """The note for an event that happens now."""
    return EventNote(time.time(), step, clean(kind, MAX_NAME), fit_detail(detail))


def fit_detail(detail: dict[str, Any]) -> str:
    """A detail as JSON within the limit. The largest values are cut, and `truncated` names them."""
    kept = dict(detail)
    cut: list[str] = []
    while len((text := to_json({**kept, "truncated": cut} if cut else kept)).encode()) > MAX_DETAIL:
        if not kept:
            return '{"truncated":[]}'
        name = max(kept, key=lambda name: len(to_json(kept[name])))
        value = kept.pop(name)
        if isinstance(value, str | list | tuple) and len(value) > 1:
            kept[name] = value[: len(value) // 2]
        if name not in cut:
            cut.append(name)
    return text
