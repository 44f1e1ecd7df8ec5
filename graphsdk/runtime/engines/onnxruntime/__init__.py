"""The onnxruntime engine, which runs each partition of a graph as one onnxruntime session.

`rules` says which nodes it takes and how they are translated, `engine` makes the sessions, and `binding` runs them.
"""
