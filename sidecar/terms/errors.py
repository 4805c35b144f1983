"""The exception for a user's mistake, as opposed to a fault of ours."""


class UsageError(ValueError):
    """Wrong input. Its message names the cause and the fix, and a command prints it alone."""
