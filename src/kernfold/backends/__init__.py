"""Back ends: print the loop program, compile it and load it."""
