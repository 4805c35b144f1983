"""The format's version, and each table's schema by name. docs/format.md explains the columns."""

import pyarrow as pa

from sidecar.store.tables import TABLES

FORMAT_VERSION = 3

SCHEMAS: dict[str, pa.Schema] = {name: table.schema for name, table in TABLES.items()}
