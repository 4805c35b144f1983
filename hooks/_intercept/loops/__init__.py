"""Finds the Python loops that carry a tensor from one iteration to the next, and traces them.

The `Finder` decides when to trace. A `Session` then follows the frames of one thread, through
`sys.monitoring` or `sys.settrace`, each with a `Cursor`. At the end of each iteration a `Run` reads
the loop's variables. Its first iterations are a `Trial`, in which the autograd graph tells which
variables are state. From then on each iteration is a call of a `Loop`, made by `Timesteps`.
"""
