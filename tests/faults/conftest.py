from tests.client.rig import rig  # noqa: F401
