"""Front ends, which take over the work of whole models from their frameworks."""
