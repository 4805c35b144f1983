"""Checks whether a model learns, and looks for common mistakes. It need not be recurrent."""
