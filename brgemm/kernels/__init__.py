"""Generated arithmetic: the micro-kernels, the routines that move data, and each operation's driver."""
