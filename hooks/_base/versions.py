"""Which releases of torch are known to work. It uses no private API, so it loads on any."""

import torch

TESTED = ("2.13.0",)


class UnsupportedTorch(RuntimeError):
    """This release of torch has changed something that the hooks rely on."""

    def __init__(self, change: str) -> None:
        super().__init__(
            f"torch {torch.__version__} is not supported by this release of grad-sidecar "
            f"({change}). Upgrade grad-sidecar, or use torch {TESTED[-1]}"
        )


def is_tested() -> bool:
    """Whether the test suite has passed on the installed torch. A nightly build does not count."""
    return str(torch.__version__).partition("+")[0] in TESTED
