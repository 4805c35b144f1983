"""Warns that the sidecar did not finish the run, or had not when it was copied."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding


def check(analysis: Analysis) -> Iterator[Finding]:
    if analysis.diagnosis.state == "crashed":
        yield Finding(
            "warning",
            "The sidecar did not finish this run. All that it acknowledged is read here.",
            "crashed",
            "`sidecar recover` writes the rest of the Parquet files.",
        )
    elif analysis.diagnosis.state == "copied":
        yield Finding(
            "note",
            "This is a copy, made while the run was being written.",
            "copied",
            "Copy the run again for its later steps.",
        )
