"""The names that a run can hold are all in the manual."""

from pathlib import Path

import pytest

from sidecar.terms.events import EventKind
from sidecar.terms.health import Measured, Skipped
from sidecar.terms.reasons import RefusalReason, StepStatus
from sidecar.terms.signals import Group

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("names", "page"),
    [
        (EventKind, "format.md"),
        (StepStatus, "format.md"),
        (RefusalReason, "protocol.md"),
        (Group, "signals.md"),
        (Measured, "findings.md"),
        (Skipped, "findings.md"),
    ],
)
def test_every_name_is_documented(names, page):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
