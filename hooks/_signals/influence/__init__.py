"""`influence`: how the gradient at one position of a module's output spreads over its input."""
