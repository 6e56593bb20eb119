"""Problems: formulas with their reductions. The derivative of a problem is more problems."""
