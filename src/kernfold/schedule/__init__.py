"""Schedules, and the one loop program that both back ends print."""
