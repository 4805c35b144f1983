"""Reports from a rank to the launcher. Sending one never raises."""

import os
from typing import Any

import msgspec

from sidecar.client.identity import process_name
from sidecar.protocol.launch import REPORTS, Report
from sidecar.terms.guards import own_errors
from sidecar.terms.reports import UNRECORDED
from sidecar.terms.terminal import say


def stand_down(reason: str) -> None:
    """Tells the user, and the launcher, that this process trains without being recorded."""
    say(f"{reason}. Training goes on, unrecorded")
    report(UNRECORDED, {"reason": reason})


def report(kind: str, detail: dict[str, Any]) -> None:
    """Leaves a line for the summary of `sidecar run`, if that is what started this process."""
    path = os.environ.get(REPORTS)
    if not path:
        return
    try:
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(to_json(Report(process_name(), kind, detail)).encode() + b"\n")
    except own_errors(OSError):
        pass


def to_json(value: object) -> str:
    """Any value as JSON. What JSON cannot hold becomes text."""
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (TypeError, ValueError, RecursionError):
        return msgspec.json.encode({"unencodable": ascii(value)}).decode()


def clean(text: str, limit: int) -> str:
    """The text as valid UTF-8 of at most `limit` bytes. A file name's stray bytes are escaped."""
    return text.encode(errors="backslashreplace")[:limit].decode(errors="ignore")
