"""What runs in registers: the nest, its products and schedules, the tiles, the epilogue and activations."""
