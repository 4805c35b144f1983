"""The names that ranks, the sidecar and the readers share, each declared once."""
