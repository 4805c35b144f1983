"""The sidecar process: receive, acknowledge, aggregate.

`Server` is the loop. Notes come from the `Receiver` (the socket) or a `RingReader` into each rank's
`IncomingStream`. The `BatchBuilder` turns them into journal entries: its `RankRegistry` numbers the
attempts, and its `StepBarrier` says when all ranks have sent a step. The `Committer` writes them.
"""
