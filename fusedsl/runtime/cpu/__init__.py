"""Compiling, allocating and launching on the CPU."""
