"""Recomputes the backward pass of a built-in layer, to get the gradients that its kernel hides.

`scan.Replay` takes what one layer was given and what it returned. It cuts the timesteps into
chunks, and runs the maths of the layer's cell family on each. To add a family, write one file like
`gru.py`, with a `Chunk` subclass and a `Family` value, and list that value in `families.py`.
"""
