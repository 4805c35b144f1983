"""A run as a notebook's output: plain HTML and SVG, which need no script and no extension."""

from sidecar.readers._rendering.notebook.cell import render

__all__ = ["render"]
