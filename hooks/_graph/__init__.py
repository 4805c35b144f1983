"""The tracer's data model: targets, their calls and sequences, and the backward pass.

A target is a module, tap or loop whose calls can be traced. A sequence is a chain of its calls,
each of which depends on the one before. Nothing here patches torch: `_intercept` does.
"""
