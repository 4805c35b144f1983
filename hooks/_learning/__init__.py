"""Checks of whether a model learns, and of the everyday reasons why not. They need no site."""
