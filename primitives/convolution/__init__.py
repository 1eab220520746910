"""Convolutions. In call order: layer, filters, checks, plan, fallback."""
