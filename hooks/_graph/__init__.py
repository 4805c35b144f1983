"""What tracing knows: targets, their calls and sequences, and the backward pass."""
