"""Gradients of a trace: what is recorded on the way forward, and the way back."""
