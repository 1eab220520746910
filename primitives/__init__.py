"""One module for each public operation."""
