"""The ways to get the state gradients of a fused layer. `registry.py` lists them."""
