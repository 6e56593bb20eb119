"""Tests that need neither torch nor POSIX, and so run on every platform. References are dense NumPy in float64."""
