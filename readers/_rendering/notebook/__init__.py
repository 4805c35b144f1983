"""A run as a notebook's output: plain HTML and SVG, which need no script and no extension."""

from sidecar.readers._rendering.notebook.cell import more_steps, render

__all__ = ["more_steps", "render"]
