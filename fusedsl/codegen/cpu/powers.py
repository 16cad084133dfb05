"""`x ** y` where all lanes have the same y, which most often allows a quicker form."""

from __future__ import annotations

from fusedsl.codegen.cpu.arithmetic import Arithmetic
from fusedsl.codegen.cpu.function import I1, I64
from fusedsl.codegen.cpu.vectors import Registers, Vector
from fusedsl.codegen.powers import ConstantPower

MAX_BY_SQUARING = 64  # past this, a general power takes no longer


def shared_power(emit: Arithmetic, user: Arithmetic, base: Vector, exponent: Vector) -> Vector:
    """For an exponent of one lane that is known only at run time. It needs a true fused multiply-add."""
    function, do, powers = emit.function, emit.do, ConstantPower(emit, base.dtype)
    result, size = Registers(emit, [base], base.lanes), do("absolute", exponent)
    is_small = do("bitwise_and", do("less_equal", 1, size), do("less_equal", size, MAX_BY_SQUARING))
    is_whole = emit.any_lane(do("bitwise_and", is_small, do("equal", do("trunc", size), size)))
    is_half = emit.any_lane(do("equal", exponent, 0.5))
    with function.when(is_whole):
        result.set([_by_squaring(emit, powers, base, exponent)])
    with function.when(is_half):
        result.set([do("sqrt", powers.for_root(base))])
    with function.when(emit.builder.not_(emit.builder.or_(is_whole, is_half))):
        result.set([user.do("power", base, exponent)])
    return result.get()[0]


def _by_squaring(emit: Arithmetic, powers: ConstantPower[Vector], x: Vector, exponent: Vector) -> Vector:
    function, builder = emit.function, emit.builder
    count = builder.fptosi(builder.extract_element(emit.do("absolute", exponent).value, I64(0)), I64)
    start = Registers(emit, [x, emit.constant(0, x.dtype)], x.lanes)
    with function.when(emit.any_lane(emit.do("less", exponent, 0))):
        start.set(powers.reciprocal(x))
    base = start.get()
    product = Registers(emit, base, x.lanes)
    # For each bit after the first: square, and then multiply by the base if the bit is set.
    bit = function.counter(function.index(builder.sub(I64(62), builder.ctlz(count, I1(1)))))
    with function.repeat_while(lambda: function.compare(bit.get(), ">=", 0), "power"):
        product.set(powers.times(product.get(), product.get()))
        with function.when(
            function.compare(function.index(builder.lshr(count, bit.get().value)) & 1, "!=", 0)
        ):
            product.set(powers.times(product.get(), base))
        bit.set(bit.get() - 1)
    return powers.rounded(*product.get())
