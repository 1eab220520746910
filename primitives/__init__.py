"""The inner product and what is built on it: checks, planning, the tile driver and the executor."""
