"""Choosing and reading the rows of a run, in bounded memory. Nothing here judges them."""
