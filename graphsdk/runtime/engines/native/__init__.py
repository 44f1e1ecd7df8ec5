"""The native engine: Python plans, and a small core in C runs the plan.

`rules/` turns nodes into instructions, through an `assembler`. A `program` holds them with their memory, and runs them
in `core/`. A graph is either one program (`execution`), or has programs as `stretches` between torch's kernels.
"""
