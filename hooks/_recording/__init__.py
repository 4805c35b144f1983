"""Turns a backward pass into results: tensors for `capture`, or a record for the sidecar.

A `Recorder` (recorder.py) chooses the sites, and starts a tape of the pass. The tape is reduced to
blocks, which go to a sink (sinks.py): that of capture.py, or that of payload.py.
"""
