"""Scaled dot-product attention. In call order: function, operation, checks, plan, fallback."""
