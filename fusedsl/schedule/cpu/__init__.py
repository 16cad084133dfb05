"""Chooses how a nest runs on a CPU, and cuts it into tasks. Nothing here imports a compiler."""
