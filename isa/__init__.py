"""Instruction sets: targets, detection, the IR builder, vector operations and the capability table."""
