"""What operators' rules share. The families of operators stand beside this package, and docs/extending.md is the guide.

- `checks` serves type rules.
- `tensors` serves decompositions and gradients, which add nodes, and `gradients` serves only the latter.
- `labels` serves sharding rules.
"""
