"""Compiles, caches, allocates and launches."""
