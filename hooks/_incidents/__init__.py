"""Measures every step, and stores the whole of one that has a NaN or a spike: an incident.

monitor.py takes each backward pass's loss and gradient norm, and detector.py judges them. Until
then, standby.py holds the step's tensors and boundary.py the model's inputs. flight.py sends or
drops the step, budget.py limits how many are stored, and writer.py writes the incident's row. With
`incidents="save"`, snapshot.py and saved_file.py keep what reproduce.py needs.
provenance.py leads from an incident to its dataset rows and, with `--trace`, to its operation.
"""
