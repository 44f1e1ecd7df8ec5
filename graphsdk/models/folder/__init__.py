"""Models in the layout of transformers and sentence-transformers: in a folder, or on Hugging Face's hub."""
