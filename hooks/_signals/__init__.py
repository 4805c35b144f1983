"""Turns the gradients that the hooks kept into blocks of named signals. Start at tape.py."""
