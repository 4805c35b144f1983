"""Finds and traces Python loops that have no cell module, such as `for x in xs: h = f(x, h)`.

1. `finder.py` decides when loops are traced, and gives each thread a `Session`.
2. A session gets line events from `sys.monitoring` or `sys.settrace`. A `Cursor` for each frame
   turns them into the starts and ends of iterations.
3. A `LoopRun` reads the loop's variables after each iteration. After a few, a `StateDetector`
   tells from the autograd graph which variables are recurrent state.
4. If any are, the loop becomes a `Loop` target, and an `IterationTracer` makes each iteration
   one of its calls. `known.py` remembers the loop for later steps.
"""
