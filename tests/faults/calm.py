"""What a run must hold after a fault that loses nothing."""

from sidecar.store.snapshot import open_snapshot
from tests.client.fakes import INCIDENT_EVERY, saved_bytes
from tests.client.rig import accounts, read
from tests.store.building import build_usual_run


def assert_undisturbed(rig, ranks, steps):
    calm = build_usual_run(rig.folder / "calm", ranks, steps)
    assert open_snapshot(rig.run).state == "finished"
    for rank in range(ranks):
        assert accounts(rig.run, rank) == (list(range(steps)), {})
    for table in ("stats", "tensors", "aggregate", "steps"):
        assert read(rig.run, table).equals(read(calm, table)), table


def assert_has_everything(rig, ranks, steps):
    """After the order "everything": each row of the three newer tables once, and each file."""
    each = [(step, rank) for step in range(steps) for rank in range(ranks)]

    def rows(table, *columns):
        found = read(rig.run, table).select(["step", "rank", *columns]).to_pylist()
        return [tuple(row.values()) for row in found]

    assert rows("metrics", "loss", "grad_norm") == [(s, r, s / 2, r + s / 4) for s, r in each]
    assert set(rows("health", "measure", "lag", "value")) == {
        (step, rank, *measure)
        for step, rank in each
        for measure in (("reach", 0, step), ("reach", 1, step + 0.5), ("dead", None, -step))
    }
    incidents = rows("incidents", "reason", "file")
    assert [row[:3] for row in incidents] == [
        (s, r, None) for s, r in each if not s % INCIDENT_EVERY
    ]
    assert len(list((rig.run / "saved").iterdir())) == len(incidents)
    for step, rank, _, file in incidents:
        assert (rig.run / file).read_bytes() == saved_bytes(rank, step)
        assert (rig.run / file).stat().st_mode & 0o777 == 0o600
