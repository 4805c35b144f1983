"""The terminal's view of a run, made of the sections that `summary` lists."""
