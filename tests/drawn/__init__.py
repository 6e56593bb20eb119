"""The parts of the property test: programs as source text, their dense meaning, and how far rounding can move them."""
