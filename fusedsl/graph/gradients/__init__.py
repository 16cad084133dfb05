"""Reverse-mode differentiation, as a transform that adds nodes to a graph."""
