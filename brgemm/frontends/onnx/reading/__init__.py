"""From a model's file to a graph of nodes, with their types and constants."""
