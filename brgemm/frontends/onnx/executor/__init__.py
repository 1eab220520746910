"""Puts tasks and cuts in order, and runs them."""
