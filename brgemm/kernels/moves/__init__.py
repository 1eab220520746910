"""Routines that rearrange or convert data: packing, staging, copying, rounding and quantising."""
