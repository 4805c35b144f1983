"""The public face of the readers: `Run`, `Comparison`, and the functions that make them."""
