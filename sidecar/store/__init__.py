"""A run's folder: its journal, its tables and their Parquet files.

The `Writer` appends entries to the journal. `Replay` turns entries into the rows of `tables/`,
both for the writer's files and for a reader's `Snapshot`.
"""
