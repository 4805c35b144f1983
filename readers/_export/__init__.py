"""A run in another tool's format.

A format is a module here that defines `FORMAT`, a `format.Format`. To add one, write the module and
list its name in `sidecar.terms.exports`. It is imported only when it is asked for, so it may import
an optional package at its top, and should raise UsageError there if that is missing.
"""
