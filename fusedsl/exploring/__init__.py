"""Draws plans, and compares schedules. Only this package uses the libraries of the `notebook` extra."""
