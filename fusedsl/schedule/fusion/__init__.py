"""Decides what goes together: which values are stored, and which share one kernel."""
