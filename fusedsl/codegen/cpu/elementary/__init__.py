"""Elementary functions on vectors of float32 or float64, within 4 ULP."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from fusedsl.codegen.cpu.elementary import algebraic, circular, exponential, logarithmic
from fusedsl.codegen.cpu.elementary.libm import call_by_lane
from fusedsl.codegen.cpu.elementary.vectors import Context, Real

_VECTORISED: dict[str, Callable[..., Real]] = {
    name: getattr(module, name)
    for module, names in (
        (exponential, "exp exp2 expm1 sinh cosh tanh erf erfc"),
        (logarithmic, "log log2 log10 log1p arcsinh arccosh arctanh"),
        (circular, "sin cos tan arcsin arccos arctan arctan2"),
        (algebraic, "power cbrt hypot fmod"),
    )
    for name in names.split()
}
FUNCTIONS = frozenset({*_VECTORISED, "nextafter", "ldexp"})


def emit(
    builder: ir.IRBuilder, name: str, operands: Sequence[ir.Value], *, fma: bool, fastmath: bool
) -> ir.Value:
    """Apply one of FUNCTIONS to vectors of any lane count. It may leave `builder` in a new block.

    `fma` says whether the target has fused multiply-add. `fastmath` picks shorter polynomials.
    """
    if name not in _VECTORISED:
        return call_by_lane(builder, name, operands)
    context = Context(builder, fma, fastmath)
    return _VECTORISED[name](*(Real(context, operand) for operand in operands)).value
