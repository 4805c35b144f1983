"""From a model and the user's patterns to named sites."""
