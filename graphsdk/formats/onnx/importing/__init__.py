"""Turning a standard ONNX model into a graph.

`model.py` reads the model and drives the rest. `translator.py` visits each node, and either computes it at once
(`folding.py`), or calls its rule (`rules/`), or translates the function that defines it. What cannot be translated is
collected in `problems.py`, and reported together at the end.
"""
