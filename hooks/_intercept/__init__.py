"""Seeing calls and backward passes, by wrapping functions of torch and of the user's classes."""
