"""The checks, one to a module. `registry` lists them, and says how to add one."""
