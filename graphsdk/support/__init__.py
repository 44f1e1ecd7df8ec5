"""Small utilities that know nothing about graphs: files, logging, optional packages, text and channels."""
