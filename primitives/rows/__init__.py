"""The work between a model's products, which goes row by row."""
