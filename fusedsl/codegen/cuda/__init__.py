"""Prints numba.cuda kernels for scheduled nests. Only `primitives` imports numba."""

from fusedsl.codegen.cuda.launch import KernelLaunch, LaunchSequence, Parameter
from fusedsl.codegen.cuda.sequence import launches

__all__ = ["KernelLaunch", "LaunchSequence", "Parameter", "launches"]
