"""An analysis, or a comparison of several, as people see it.

terminal   what `sidecar inspect` prints
report/    the HTML page
notebook   a cell's output
figures/   the plotly figures of the report and of `Run.plot`
markup     the HTML that the page and the notebook share
content    the words and tables that all of them share

Plotly and rich are slow to import, so `Run` imports these modules only when they are needed.
"""
