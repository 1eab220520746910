"""Convolutions. In call order: layer, filters, operation, checks, plan (or pointwise), fallback."""
