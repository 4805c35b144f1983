"""Run by every Python process that inherits the test device, which puts this on PYTHONPATH."""

from tests.mock_cuda.loading import enable

enable()
