"""Runs a function on proxies and records what it does."""
