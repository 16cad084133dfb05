"""Fuse ordinary NumPy functions into GPU and CPU kernels."""
