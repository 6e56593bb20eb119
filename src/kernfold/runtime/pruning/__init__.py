"""Calls that skip pairs: the settings in force, and the launches that probe, sort and fold."""
