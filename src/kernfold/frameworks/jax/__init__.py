"""JAX arrays: a primitive with its rules, and the handler through which XLA calls our kernels."""
