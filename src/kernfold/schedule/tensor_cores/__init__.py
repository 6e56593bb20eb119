"""Wide formulas on a GPU's tensor cores. `docs/architecture.md` gives the method."""
