"""GGUF files: their header, and the fields and tensors in them."""
