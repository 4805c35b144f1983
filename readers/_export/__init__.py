"""A run in another tool's format: its tables as Arrow files, or its curves on a dashboard.

To add a dashboard, write a module here that defines `DASHBOARD`, a subclass of `Dashboard`, and
list its name in `sidecar.terms.exports`. It is imported only when it is asked for, so it may import
an optional package at its top, and should raise `missing_client` if that fails.
"""
