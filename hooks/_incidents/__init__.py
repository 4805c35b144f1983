"""Measures every step, and stores the whole of one that has a NaN or a spike: an incident.

monitor.py takes each backward pass's loss and gradient norm, and detector.py judges them. Until
then, standby.py holds the step's tensors and boundary.py the model's inputs. flight.py sends or
drops the step, and writer.py writes the incident's row, if budget.py allows. bad_forward.py handles
a NaN that no backward pass follows. With `incidents="save"`, snapshot.py and saved_file.py keep
what reproduce.py needs. dataset_rows.py leads from an incident to its rows in the dataset, and
trace.py, with `--trace`, to the operation that made the NaN.
"""
