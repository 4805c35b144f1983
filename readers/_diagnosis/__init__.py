"""From a run's rows to its diagnosis. Each module imports only those below it.

analyse    takes the measures, then runs the checks
checks/    each turns measures into findings
analysis   what checks and renderers are given
wording    names and numbers as people read them
result     `Diagnosis`
finding    `Finding`
measures/  numbers from the rows: decay, the first NaN, spikes, odd ranks
"""
