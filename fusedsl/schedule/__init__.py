"""Cuts a graph into loop nests and chooses a schedule for each."""
