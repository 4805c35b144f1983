"""Finding the model that a module belongs to, when nobody has named one."""

import gc
import time

from torch import nn

from .._base.modules import unwrap

_FREE_SCANS, _SCAN_SHARE = 20, 0.02  # after that many, scans may take this share of the time


class LiveModules:
    """Scans the heap. A registration hook would give wrong names after a deepcopy or a load."""

    def __init__(self) -> None:
        self._scans, self._seconds, self._born = 0, 0.0, time.monotonic()

    def outermost(self, module: nn.Module) -> nn.Module:
        """The outermost module that holds this one."""
        parents: dict[int, nn.Module] = {}
        for parent in self._scan():
            for child in parent.children():
                parents.setdefault(id(child), parent)
        while id(module) in parents:
            module = parents.pop(id(module))
        return unwrap(module)

    def roots(self) -> list[nn.Module]:
        """Every module that no other holds."""
        modules = self._scan()
        inner = {id(child) for module in modules for child in module.children()}
        return [unwrap(module) for module in modules if id(module) not in inner]

    def _scan(self) -> list[nn.Module]:
        started = time.monotonic()
        if self._scans >= _FREE_SCANS and self._seconds > _SCAN_SHARE * (started - self._born):
            return []
        found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        self._scans += 1
        self._seconds += time.monotonic() - started
        return [module for module in found if "_modules" in vars(module)]
