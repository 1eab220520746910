"""The back end of `torch.compile`.

Each node of Dynamo's graph is tried on stand-ins (plan.py), alone or as the end of a pattern (patterns.py),
with the function that does its work in our operations (lowerings.py). Neighbours that pass make a stretch,
which runs as a program (stretch.py). PyTorch runs the rest, in the order that it had (backend.py).
"""
