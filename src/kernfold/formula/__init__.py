"""Formulas: an immutable graph of shared nodes, the table of primitives, and passes over them."""
