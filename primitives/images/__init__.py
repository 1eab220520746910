"""Pooling, resizing and padding. In call order: functions, operation, windows."""
