"""What the NumPy and the torch side of the pykeops interface share. It uses kernfold's public interface alone."""
