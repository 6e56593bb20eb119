"""Pair sets, and the tables by which kernels visit them."""
