"""Gives `TRACER` the parts that tracer.py cannot import, because they import it."""

from .forward import wrap_forward
from .loops.finder import LOOP_FINDER
from .tracer import TRACER
from .wrappers import patch_torch

__all__ = ["TRACER"]

TRACER.wrap_forward, TRACER.on_listeners_changed = wrap_forward, LOOP_FINDER.update
TRACER.also_patch(patch_torch)
