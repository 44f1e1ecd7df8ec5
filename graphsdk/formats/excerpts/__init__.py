"""Parts of a graph as small ONNX models, which are made for netron to draw and cannot be loaded.

Each kind of file becomes an `Outline`. A view chooses some of its nodes, and puts them on a `Canvas`.
"""
