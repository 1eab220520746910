"""Programs: a function is traced, fused, laid out in memory, and run by one native call."""
