"""The contents of Const and Variable nodes, which are read only when somebody needs them."""
