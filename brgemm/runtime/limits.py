"""Limits that generated code is built round, and that `import brgemm` must know without loading that."""

MAX_THREADS = 256
