"""The tables of a run. To add one, declare a `Table` in a file of its own, and list it here.

The writer, snapshots, recovery and `sidecar verify` all follow this list.
"""

from sidecar.store.tables.aggregate import AGGREGATE
from sidecar.store.tables.batches import BATCHES
from sidecar.store.tables.health import HEALTH
from sidecar.store.tables.logs import EVENTS, INCIDENTS, METRICS
from sidecar.store.tables.stats import STATS
from sidecar.store.tables.steps import STEPS
from sidecar.store.tables.table import Table
from sidecar.store.tables.tensors import TENSORS

TABLES: dict[str, Table] = {
    table.name: table
    for table in (STATS, AGGREGATE, TENSORS, STEPS, EVENTS, METRICS, INCIDENTS, HEALTH, BATCHES)
}
