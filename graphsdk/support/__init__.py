"""Small utilities that know nothing about graphs: files, logging, warnings, optional packages, text and channels."""
