"""The sidecar process: receive, acknowledge, aggregate.

`Server` is the loop. Notes come from the `Receiver` (the socket) or a `Ring` into each rank's
`IncomingStream`. The `Ledger` turns them into journal entries, with the `Roster` for attempts and
the `Sealer` for aggregates. The `Committer` writes the entries to the store.
"""
