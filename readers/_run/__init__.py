"""`Run`, the public face of the readers.

Its methods are grouped by subject, a class to a module. To add a group, derive a class from
`base.RunBase` and list it among the bases of `run.Run`.
"""
