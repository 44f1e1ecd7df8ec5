"""Facts about graphs that several parts of the package need, such as their communication."""
