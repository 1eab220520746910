"""Public batch-reduce kernels. In call order: kernel, operation, plan."""
