"""The plotly figures. `registry` lists them, and says how to add one."""
