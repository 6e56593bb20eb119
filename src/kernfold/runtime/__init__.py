"""The runtime: caches, threads and launches."""
