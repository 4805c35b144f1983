"""The tracer of this process. It is the only global that the hooks change."""

from .call_log import new_log
from .forward import wrap_forward
from .loops.finder import Finder
from .tracer import Tracer
from .wrappers import patch_torch

TRACER = Tracer(patch_torch, wrap_forward, new_log, Finder)
