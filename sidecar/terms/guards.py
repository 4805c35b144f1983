"""Tells our own failures from exceptions that the script raised while our code was running.

Python runs a signal handler between any two bytecodes, ours included. If that handler raises, as
for a pre-emption notice, the exception belongs to the script, and no guard of ours may catch it.
"""

import inspect
import signal
import sys
from traceback import walk_tb
from types import FrameType

_OUR_LIBRARIES = {"sidecar", "torch", "numpy", "zmq", "msgspec", *sys.stdlib_module_names}


class _NeverRaised(Exception):
    """An `except` clause with this class catches nothing."""


def own_errors(kind: type[Exception] = Exception) -> type[Exception]:
    """Write `except own_errors() as error:` to catch `kind`, unless the script raised it."""
    error = sys.exception()
    return _NeverRaised if error is not None and is_from_script(error) else kind


def is_from_script(error: BaseException) -> bool:
    """Whether a signal handler raised an exception, or another thread sent it, as timeouts do."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if any(map(_is_signal_handler, frames[1:])):
        return True
    # An exception that another thread sends has no frame of its own.
    has_own_frame = not frames or _package(frames[-1].f_globals.get("__name__")) != "sidecar"
    return not has_own_frame and _package(type(error).__module__) not in _OUR_LIBRARIES


def _is_signal_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. If it deleted that, go by its code."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest is not None and type(values.get(rest)) is tuple:
        given += values[rest]
    if frame.f_back is not None and any(each is frame.f_back for each in given):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(each, "__code__", None) is frame.f_code for each in handlers)


def _package(module: object) -> str:
    return str(module).partition(".")[0]
