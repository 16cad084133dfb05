"""Compile, allocate and launch on NVIDIA GPUs. The driver and the compiler are imported on first use."""
