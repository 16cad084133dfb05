"""Runs a function's rewritten code, and decides what becomes of each thing that it does."""
