"""Turns a backward pass into results: tensors for `capture`, or a record for the sidecar.

A `Recorder` (recorder.py) chooses the sites, and starts a tape of the pass. The tape is reduced to
blocks, which go to a sink (sinks.py). For `watch`, payload.py lays their statistics out as a
record, and sender.py sends it.
"""
