"""All generated arithmetic: the loop nest, the micro-kernels, the epilogue, packing and the tile driver."""
