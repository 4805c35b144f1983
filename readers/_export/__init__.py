"""A run in another tool's format: its tables as Arrow files, or its curves on a dashboard.

A dashboard is a module here that defines `BOARD`, a subclass of `board.Board`. To add one, write
the module and list its name in `sidecar.terms.exports`. It is imported only when it is asked for,
so it may import an optional package at its top, and should raise `missing_client` if that fails.
"""
