"""Health checks: extra measurements, taken on a few steps, on which the diagnosis rests.

`schedule.py` chooses those steps, and lists what runs in them.
"""
