"""From a run's rows to its diagnosis. Each module imports only those below it.

analyse    takes the measures, then runs the checks
checks/    each turns measures into findings
fixes      the code that findings tell the user to run
analysis   what checks and renderers are given
wording    names and numbers as people read them
result     `Diagnosis` and `Finding`
measures/  numbers from the rows: decay, the first NaN, spikes, odd ranks
"""
