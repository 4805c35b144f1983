"""An analysis as people see it.

report/    the HTML report, a list of sections
terminal/  the terminal's summary, a list of sections
figures/   the plotly figures of the report and of `Run.plot`

Plotly and rich are slow to import, so `Run` imports these packages only when they are needed.
"""
