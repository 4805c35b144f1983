"""Health checks: what a few steps measure, beside their signals, so that findings can be given.

`schedule.py` chooses those steps, and lists what runs in them.
"""
