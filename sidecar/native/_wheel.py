"""The command that builds our wheel. Only setuptools loads it, as pyproject.toml tells it to."""

import sysconfig

from setuptools.command.bdist_wheel import bdist_wheel


class Abi3Wheel(bdist_wheel):  # type: ignore[misc]
    """Tags the wheel for every Python from 3.11 on."""

    def finalize_options(self) -> None:
        # A free-threaded Python has no abi3. setuptools would refuse the tag, and fail the install.
        if not sysconfig.get_config_var("Py_GIL_DISABLED"):
            self.py_limited_api = "cp311"
        super().finalize_options()
