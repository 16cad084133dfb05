"""Rewrites a function so that each of its contacts with other objects calls a hook."""
