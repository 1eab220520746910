"""Public batch-reduce kernels. In call order: kernel, checks, plan."""
