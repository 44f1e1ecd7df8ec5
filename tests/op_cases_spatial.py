"""The cases of convolution, pooling, channel norms, padding and resizing. op_cases.py includes them."""

SPATIAL_CASES = []
