"""Convolutions. In call order: layer, filters, checks, plan (or pointwise), fallback."""
