"""`watch`: counts a model's steps, chooses which to record, and sends them to the sidecar."""
