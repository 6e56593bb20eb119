"""The routines of a neighbour search. `sparse.cell_list` runs them, and says which tables they share."""
