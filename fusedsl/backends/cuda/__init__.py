"""The CUDA back end, and the calls on a GPU that are not fused."""
