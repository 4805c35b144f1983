"""The flight recorder: metrics at every step, and the whole of a step that goes wrong."""
