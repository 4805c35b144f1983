"""What a run must hold after a fault that loses nothing."""

from sidecar.store.snapshot import open_snapshot
from tests.client.rig import accounts, read
from tests.store.building import build_usual_run


def assert_undisturbed(rig, ranks, steps):
    calm = build_usual_run(rig.folder / "calm", ranks, steps)
    assert open_snapshot(rig.run).state == "finished"
    for rank in range(ranks):
        assert accounts(rig.run, rank) == (list(range(steps)), {})
    for table in ("stats", "tensors", "aggregate", "steps"):
        assert read(rig.run, table).equals(read(calm, table)), table
