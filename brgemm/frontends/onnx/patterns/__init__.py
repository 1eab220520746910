"""From nodes to tasks: what is taken, and what is fused into it."""
