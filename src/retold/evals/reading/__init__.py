"""A saved eval: its format, its summary, and comparing two."""
