"""The measures of a health check. `registry.py` lists their collectors."""
