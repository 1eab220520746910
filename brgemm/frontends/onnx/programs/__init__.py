"""Puts tasks and cuts in order, and makes programs of the stretches between the cuts."""
