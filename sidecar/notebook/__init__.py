"""`examine`, which joins the hooks to the readers through a run in a temporary folder."""

from sidecar.notebook.examination import Examination, examine

__all__ = ["Examination", "examine"]
