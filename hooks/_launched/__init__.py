"""Runs inside a script under `sidecar run`, and finds its models as they are called.

launcher.py makes a `Model` of each outermost module. classifier.py decides whether a module is only
a copy of a known model, such as MAML makes for each task.
"""

from .launcher import activate

__all__ = ["activate"]
