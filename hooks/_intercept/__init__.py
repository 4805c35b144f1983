"""The tracer: it wraps `forward`, the recurrent kernels and autograd's engine, to see every call.

Start at tracer.py. `wrappers.py` lists the patches, `forward.py` handles a module's call, and
`engine.py` a backward pass. Other packages import `TRACER` from process.py.
"""
