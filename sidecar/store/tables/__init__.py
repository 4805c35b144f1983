"""The tables of a run. To add one, declare a `Table` in this folder, and list it here.

The writer, snapshots, recovery and `sidecar verify` all follow this list.
"""

from sidecar.store.tables.aggregate import AGGREGATE
from sidecar.store.tables.blocks import BATCHES, HEALTH, STATS
from sidecar.store.tables.logs import EVENTS, INCIDENTS, METRICS
from sidecar.store.tables.steps import STEPS
from sidecar.store.tables.table import Table
from sidecar.store.tables.tensors import TENSORS

TABLES: dict[str, Table] = {
    table.name: table
    for table in (STATS, AGGREGATE, TENSORS, STEPS, EVENTS, METRICS, INCIDENTS, HEALTH, BATCHES)
}
