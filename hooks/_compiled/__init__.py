"""Records what runs inside a `torch.compile` graph, without changing the graph that trains.

While Dynamo traces, `notes.py` notes where modules are called and where loops begin an iteration.
A `Program` is a copy of the graph with those notes between its operations. On a step that is
recorded, `graph.py` runs the real graph, and then has `interpreter.py` run the copy eagerly, on
copies of the inputs. The tracer sees its calls and loops as it would without `torch.compile`.
`join.py` compares the outputs, and has the backward pass send their gradients through both.
"""
