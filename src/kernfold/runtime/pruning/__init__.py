"""Calls that skip pairs: whether one can, and the launches that probe, sort and fold."""
