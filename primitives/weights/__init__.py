"""Weights as layers keep them: formats, layouts, GGUF, quantising and files."""
