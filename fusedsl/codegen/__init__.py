"""Prints scheduled loop nests for a target."""
