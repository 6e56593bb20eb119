"""Wide formulas on a GPU's tensor cores. `docs/design.md` gives the method."""
