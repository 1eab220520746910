"""Each operation's loops round the micro-kernels."""
