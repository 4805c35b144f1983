"""Turns a model and the user's patterns into sites: targets under the names that the user sees."""
