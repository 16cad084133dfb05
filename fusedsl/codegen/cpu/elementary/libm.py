"""The C library's scalar functions, lane by lane: for rare functions and rare arguments."""

from collections.abc import Sequence

from llvmlite import ir

from fusedsl.codegen.cpu.function import I32, call

_C_NAMES = {
    "power": "pow",
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
    "arctan2": "atan2",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
}
_DOUBLE = ir.DoubleType()


def call_by_lane(builder: ir.IRBuilder, name: str, operands: Sequence[ir.Value]) -> ir.Value:
    """A loop over the lanes, so that the code's size does not grow with their count."""
    vector = operands[0].type
    before = builder.block
    loop, after = (builder.append_basic_block(f"{name}.{part}") for part in ("lane", "done"))
    builder.branch(loop)

    builder.position_at_end(loop)
    lane, partial = builder.phi(I32), builder.phi(vector)
    value = _call(builder, name, [builder.extract_element(operand, lane) for operand in operands])
    result = builder.insert_element(partial, value, lane)
    following = builder.add(lane, I32(1))
    lane.add_incoming(I32(0), before)
    lane.add_incoming(following, loop)
    partial.add_incoming(operands[0], before)
    partial.add_incoming(result, loop)
    builder.cbranch(builder.icmp_unsigned("<", following, I32(vector.count)), loop, after)

    builder.position_at_end(after)
    return result


def _call(builder: ir.IRBuilder, name: str, arguments: list[ir.Value]) -> ir.Value:
    real = arguments[0].type
    symbol = _C_NAMES.get(name, name)
    if real != _DOUBLE and name == "nextafter":
        symbol += "f"
    elif real != _DOUBLE:
        # Some C libraries lack float forms, or are several ULP off in them.
        wide = [builder.fpext(value, _DOUBLE) if value.type == real else value for value in arguments]
        return builder.fptrunc(_call(builder, name, wide), real)
    return call(builder, symbol, real, arguments, "nounwind", "nobuiltin")
