"""Scaled dot-product attention. In call order: function, checks, plan, fallback."""
