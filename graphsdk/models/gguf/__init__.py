"""Reading and writing models in GGUF files, with the keys and tensor names that llama.cpp uses."""
