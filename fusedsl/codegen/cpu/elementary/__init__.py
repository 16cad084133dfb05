"""Elementary functions on vectors of float32 or float64."""

from collections.abc import Sequence

from llvmlite import ir

from fusedsl.codegen.cpu.elementary.libm import call_by_lane
from fusedsl.graph.primitives import ELEMENTWISE, FLOATS

FUNCTIONS = frozenset(
    {name for name, primitive in ELEMENTWISE.items() if primitive.types == FLOATS and primitive.cost >= 16}
    | {"ldexp"}
)


def emit(
    builder: ir.IRBuilder, name: str, operands: Sequence[ir.Value], *, fma: bool, fastmath: bool
) -> ir.Value:
    """Apply one of FUNCTIONS to vectors of any lane count. It may leave `builder` in a new block."""
    return call_by_lane(builder, name, operands)
